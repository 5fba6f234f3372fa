import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.codec import loads
from gateway.core.meter import MAX_BYTES, MAX_VALUES, Meter, TooLarge

TEXT = st.text('ab\\",:[{u0я中')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXT, inner, min_size=1),
    max_leaves=10,
)


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else 1


@settings(derandomize=True, max_examples=300)
@given(VALUES, st.booleans(), st.integers(1, 9))
def test_values_and_content_are_measured_the_same_however_they_are_escaped_or_cut(value, escaped, step):
    data, meter = json.dumps(value, ensure_ascii=escaped).encode(), Meter()
    for start in range(0, len(data), step):
        meter.feed(data[start : start + step])
    assert (meter.values, meter.size) == (count(value), len(json.dumps(value, ensure_ascii=False).encode()))


def test_the_limit_on_values_is_exact():
    assert len(loads(json.dumps([1] * (MAX_VALUES - 1)).encode())) == MAX_VALUES - 1
    with pytest.raises(TooLarge, match="1,000,000 JSON values"):
        loads(json.dumps([1] * MAX_VALUES).encode())


def test_json_inside_a_string_is_text():
    text = json.dumps([{"a": 1}] * MAX_VALUES)
    assert loads(json.dumps(text).encode()) == text


def test_many_very_long_integers_are_refused():
    with pytest.raises(TooLarge):
        loads(b"[%b]" % b",".join([b"9" * 4000] * 300))


def test_the_limit_on_size_is_on_content():
    assert len(loads(b'"%b"' % (b"\\u044f" * (6 << 20)))) == 6 << 20
    with pytest.raises(TooLarge, match="32 MiB"):
        loads(b'"%b"' % (b"x" * MAX_BYTES))


@pytest.mark.parametrize("number", ["1.5e-300", "1E+300", "0." + "1" * 30])
def test_a_number_that_is_slow_to_convert_counts_as_several(number):
    with pytest.raises(TooLarge):
        loads(f"[{','.join([number] * (MAX_VALUES // 3))}]".encode())


def test_a_hundred_thousand_rows_of_four_fields_are_within_the_limit():
    rows = [{"id": n, "name": "x", "price": 1.5, "sold": True} for n in range(100_000)]
    assert loads(json.dumps(rows).encode()) == rows
