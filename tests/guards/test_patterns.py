import base64
import re
import time

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gateway.guards.content import texts_in, with_texts
from gateway.guards.patterns import Patterns

SSN = r"\d{3}-\d{2}-\d{4}"


def redacted(content, *patterns):
    return with_texts(content, searched(Patterns(patterns or [SSN], []), content))


def searched(patterns, content):
    return patterns.apply(*texts_in(content), time.monotonic() + 60, in_thread=True)


def said(*parts):
    return {"message": {"messageId": "123-45-6789", "role": "ROLE_AGENT", "parts": list(parts)}}


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(["123-45-6789", " ", "a", "é", "12", "-"]), max_size=8), st.data())
def test_however_a_text_is_cut_into_chunks_no_match_survives_and_nothing_else_is_lost(words, data):
    text = "".join(words)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    content = said(*[{"text": text[begin:end]} for begin, end in zip([0, *cuts], [*cuts, len(text)], strict=True)])
    whole = "".join(part["text"] for part in redacted(content)["message"]["parts"])
    assert whole == re.sub(SSN, "[redacted]", text)
    assert (searched(Patterns([], [SSN]), content) is None) == (whole != text)


def test_a_match_is_found_around_a_thought_and_over_artifacts():
    thought = {"text": "hm", "metadata": {"adk_thought": True}}
    artifacts = [
        {"artifactId": "a", "parts": [{"text": "123-45"}, thought]},
        {"artifactId": "b", "parts": [{"text": "-6789."}]},
    ]
    task = redacted({"task": {"id": "t", "artifacts": artifacts}})["task"]
    assert [part["text"] for artifact in task["artifacts"] for part in artifact["parts"]] == ["[redacted]", "hm", "."]


def test_keys_numbers_names_and_text_files_are_read_but_ids_and_other_files_are_not():
    text, binary = (base64.b64encode(raw).decode() for raw in (b"ssn,123-45-6789", b"\xff123-45-6789"))
    data = {"123-45-6789": 1, "987-65-4321": 2, "n": 123456789, "id": "123-45-6789", "ok": 1.5}
    content = said({"data": data}, {"raw": text, "filename": "123-45-6789.csv"}, {"raw": binary})
    message = redacted(content, SSN, r"\d{9}")["message"]
    assert message["parts"] == [
        {"data": {"[redacted]": 1, "[redacted] 1": 2, "n": "[redacted]", "id": "[redacted]", "ok": 1.5}},
        {"raw": base64.b64encode(b"ssn,[redacted]").decode(), "filename": "[redacted].csv"},
        {"raw": binary},
    ]
    assert message["messageId"] == "123-45-6789"


@pytest.mark.parametrize("field", ["task", "status", "history", "artifacts", "error", "message", "other"])
def test_a_field_that_a2a_does_not_have_hides_nothing(field):
    hidden = {field: {"id": "123-45-6789", "parts": [1]}}
    params = {"message": {"parts": [{"text": "hi"}], **hidden}} | ({} if field == "message" else hidden)
    assert "6789" not in str(redacted(params))


def test_a_pattern_that_matches_any_word_leaves_the_structure_and_the_mark():
    assert redacted(said({"text": "ab"}, {"text": "c d"}), r"[a-z]+")["message"]["parts"] == [
        {"text": "[redacted]"},
        {"text": " [redacted]"},
    ]


@pytest.mark.parametrize(
    "pattern",
    [r"\${id}", "{secret}", "key{s}", "a{e<=1}", "a{2}", "a{,1}b", r"\{id}", r"\\{d}", "[{]id", r"\N{DOLLAR SIGN}"],
)
def test_braces_mean_what_they_do_in_re(pattern):
    text = r"${id} {secret} key{s} keys a{e<=1} aab \{d}"
    assert redacted(said({"text": text}), pattern) == said({"text": re.sub(pattern, "[redacted]", text)})
