import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.codec import dumps
from gateway.core.pieces import PIECE, json_pieces

TEXTS = st.text('ab"\\\n\u2028я😀\ud83d', max_size=40)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXTS, inner),
    max_leaves=20,
)


def canonical(value):
    return json.dumps(value, sort_keys=True).encode()


@settings(derandomize=True, deadline=None)
@given(VALUES, st.integers(1, 300))
def test_the_pieces_add_up_to_the_whole(value, size):
    assert b"".join(json_pieces(value, size=size)) == dumps(value)
    assert b"".join(json_pieces(value, canonical, sort=True, size=size)) == canonical(value)


@pytest.mark.parametrize(
    "value",
    [
        "x" * 10 * PIECE,
        [{"k" * 10 * PIECE: 1}],
        [1] * 5000 + ["x" * (PIECE // 2)] * 20,
        {"a": [[{str(n): n / 7 for n in range(PIECE // 2)}]]},
    ],
    ids=["text", "key", "small then large", "numbers"],
)
def test_no_piece_is_large_wherever_the_bulk_lies(value):
    pieces = list(json_pieces(value))
    assert max(map(len, pieces)) <= PIECE and len(pieces) < 100


def test_a_value_that_changes_between_pieces_still_gives_json():
    value = {"a": "x" * 9, "b": 1}
    pieces = json_pieces(value, size=4)
    first = next(pieces)
    value.clear()
    assert json.loads(first + b"".join(pieces)) == {"a": "x" * 9, "b": 1}
