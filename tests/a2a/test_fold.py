import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.a2a.answer import answer_of
from gateway.a2a.events import WIRE_STATES
from gateway.a2a.fold import TaskFold
from tests.a2a.samples import events, quick

FILE = {"url": "https://example.com/report.pdf"}


def parts(items):
    return [{"text": item} if isinstance(item, str) else item for item in items]


def said(*items, role="ROLE_AGENT"):
    return {"messageId": "m", "role": role, "parts": parts(items)}


def status(state, *items):
    return {"state": WIRE_STATES[state]} | ({"message": said(*items)} if items else {})


def update(state, *items):
    return {"statusUpdate": {"taskId": "t", "contextId": "c", "status": status(state, *items)}}


def artifact(artifact_id, *items):
    return {"artifactId": artifact_id, "parts": parts(items)}


def chunk(artifact_id, *items, append=False):
    return {"artifactUpdate": {"taskId": "t", "artifact": artifact(artifact_id, *items), "append": append}}


def task(state, *items, **fields):
    return {"task": {"id": "t", "status": status(state, *items), **fields}}


def folded(*stream):
    fold = TaskFold()
    for event in stream:
        fold.apply(event)
    return fold


def working(*texts):
    return [update("working", text) for text in texts]


DONE = update("completed")


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        ([chunk("a", "He"), chunk("b", "2"), chunk("a", "llo", append=True), DONE], "Hello\n2"),
        ([chunk("a", "He", append=True), chunk("a", "Hello"), update("completed", "Done")], "Hello"),
        ([chunk("", "1"), chunk("", "2"), chunk("", "3", append=True), DONE], "1\n23"),
        ([chunk("a", "He"), task("completed", artifacts=[artifact("a", "Hello")])], "Hello"),
        ([chunk("a", "1"), chunk("b", "2"), task("completed", artifacts=[artifact("a", "one")])], "one\n2"),
        ([chunk("a", "1"), task("completed", artifacts=[])], "1"),
        ([task("working", artifacts=[artifact("a", "1")]), chunk("a", "2", append=True), DONE], "12"),
        ([*working("He", "llo"), chunk("a", "Hello"), DONE], "Hello"),
        ([*working("He", "llo"), update("completed", "Hello")], "Hello"),
        ([*working("He", "llo"), DONE], "Hello"),
        ([*working("He", "llo"), task("completed")], "Hello"),
        ([*working("He", "llo", "Hello"), DONE], "Hello"),
        ([*working("H", "Hel", "Hello"), DONE], "Hello"),
        ([*working("ha", "ha", "ha"), DONE], "hahaha"),
        ([*working("Searching"), chunk("a", {"data": {}}), DONE], ""),
        ([task("completed", history=[said("old"), said("?", role="ROLE_USER"), said("new")])], "new"),
        ([task("input-required", "Which?", history=[said("Which?"), said("B", role="ROLE_USER")]), DONE], ""),
        ([chunk("a", "draft"), update("input-required", "Which?")], "Which?"),
        ([chunk("a", "draft"), update("failed", "No disk")], "No disk"),
        ([task("working"), {"message": said("Hello")}, DONE], "Hello"),
        ([task("input-required", "Which?"), {"message": said("Hello")}], "Hello"),
    ],
)
def test_the_answer_is_told_once(stream, text):
    assert answer_of(folded(*stream).reply())[0] == text


def test_the_first_event_need_not_be_a_task():
    fold = folded(*working("a", "b"))
    assert fold.state == "working"
    assert fold.task == {"id": "t", "contextId": "c", "status": status("working", "b"), "history": [said("a")]}


def test_a_bare_message_completes_only_what_is_not_under_way():
    message = {"message": said("hi")}
    assert (TaskFold().state, folded(message).state, folded(message).reply()) == ("submitted", "completed", message)
    assert [folded(task(state), message).state for state in ("working", "failed")] == ["working", "failed"]


def test_polling_does_not_repeat_a_status_message():
    assert "history" not in folded(task("working", "a"), task("working", "a")).task


def test_data_follows_the_same_order_as_text():
    result = chunk("a", {"data": 1}, {"data": 2})
    assert answer_of(folded(result, update("completed", {"data": 3})).reply())[1] == 2
    assert answer_of(folded(result, update("input-required", {"data": 3})).reply())[1] == 3


@pytest.mark.parametrize("reply", [{"message": said("See", FILE)}, task("completed", "See", FILE)])
def test_files_in_a_message_become_an_artifact(reply):
    assert answer_of(reply) == ("See", None, [artifact("m", FILE)])


@quick
@given(st.lists(events, min_size=2, max_size=5))
def test_later_events_change_neither_a_snapshot_nor_earlier_events(stream):
    before, fold, snapshots = copy.deepcopy(stream), TaskFold(), []
    for event in stream:
        fold.apply(event)
        snapshots.append((fold.reply(), copy.deepcopy(fold.reply())))
    assert all(snapshot == frozen for snapshot, frozen in snapshots)
    assert stream == before
