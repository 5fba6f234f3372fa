import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.variables import Expansion

seeded = settings(derandomize=True, deadline=None, database=None)
texts = st.lists(st.sampled_from(["$", "{", "}", ":-", "${A}", "$${", "A", " ", "\\1", "\n", "é"])).map("".join)
plain = st.text("ab {:-\\", max_size=5)


@seeded
@given(texts)
def test_any_text_can_be_escaped(text):
    expansion = Expansion({"A": "value"})
    assert expansion.expand(text.replace("${", "$${")) == text
    assert not expansion.problems


@seeded
@given(st.lists(st.tuples(plain, st.none() | texts, st.none() | plain), max_size=5))
def test_each_variable_gives_its_value_once_or_else_its_default(pieces):
    environment = {f"V{n}": value for n, (_, value, _) in enumerate(pieces) if value is not None}
    written = "".join(
        f"{before}${{V{n}{'' if default is None else ':-' + default}}}" for n, (before, _, default) in enumerate(pieces)
    )
    expansion = Expansion(environment)
    expected = "".join(
        before + (f"${{V{n}}}" if value is default is None else value or default or "")
        for n, (before, value, default) in enumerate(pieces)
    )
    assert expansion.expand({"${V0}": [written, 3]}) == {"${V0}": [expected, 3]}
    problem = expansion.problems.get(("${V0}", 0), "")
    for n, (_, value, default) in enumerate(pieces):
        assert (f"V{n}" in problem) == (value is None and default is None)


@pytest.mark.parametrize("text", ["${", "${A", "${}", "${1}", "${A-b}", "${A:-${B}}", "${ A }"])
def test_any_other_form_is_a_mistake(text):
    expansion = Expansion({"A": "a", "B": "b"})
    expansion.expand(text)
    assert "expected ${NAME}" in expansion.problems[()]
