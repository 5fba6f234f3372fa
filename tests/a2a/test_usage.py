import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.a2a.events import WIRE_STATES
from gateway.a2a.fold import TaskFold
from gateway.a2a.usage import USAGE, Usage, UsageCounter, read_usage, sum_usage, usage_of
from tests.a2a.samples import damaged, quick


def call(prompt, answer, event_id=None, prefix="adk", **more):
    counts = {"promptTokenCount": float(prompt), "candidatesTokenCount": float(answer), **more}
    return {f"{prefix}_usage_metadata": counts} | ({"adk_event_id": event_id} if event_id else {})


def said(metadata, role="ROLE_AGENT"):
    return {"role": role, "parts": [], "metadata": metadata}


def update(metadata, state="working", **status):
    return {"statusUpdate": {"taskId": "t", "status": {"state": WIRE_STATES[state], **status}, "metadata": metadata}}


def chunk(metadata):
    return {"artifactUpdate": {"taskId": "t", "artifact": {"parts": [], "metadata": metadata}}}


def task(state, metadata, **fields):
    return {"task": {"id": "t", "status": {"state": WIRE_STATES[state]}, "metadata": metadata, **fields}}


def total(*events, continued=False):
    counter = UsageCounter(continued)
    for event in events:
        counter.add(event)
    return counter.total()


A, B = call(10, 1, "a"), call(20, 2, "b")


@pytest.mark.parametrize(
    "events",
    [
        [update(A), update(B), update({"adk_event_id": "b"}, "completed")],
        [update(call(10, 0, "a")), update(A), update(B, message=said(B))],
        [update({}, message=said(A)), chunk(B), chunk(B), task("completed", {}, history=[said(A)])],
        [update(A), update(B), task("completed", B | {"adk_event_id": "later"})],
        [task("working", A), task("working", A | {"adk_event_id": "tool"}), task("completed", B)],
        [task("completed", B, history=[said(call(9, 9, "old")), said({}, "ROLE_USER"), said(A), said(B)])],
        [
            update(call(*n, prefix="kagent"), s)
            for n, s in [((10, 1), "working"), ((20, 2), "working"), ((20, 2), "completed")]
        ],
        [update(call(15, 1, "a")), update(call(15, 2, "b"))],
    ],
)
def test_each_model_call_is_counted_once(events):
    assert total(*events) == Usage(30, 3)


def test_two_calls_may_have_the_same_figures():
    assert total(update(call(5, 1, "a")), update(call(5, 1, "b"))) == Usage(10, 2)
    assert total(update(call(5, 1)), update(call(5, 1))) == Usage(10, 2)


def test_a_follow_up_does_not_count_the_earlier_turn():
    artifacts = [{"parts": [], "metadata": A}]
    opening = task("working", A | {USAGE: {"cost": 9}}, artifacts=artifacts)
    assert total(opening, update(B), task("completed", B, artifacts=artifacts), continued=True) == Usage(20, 2)
    assert total(opening, task("completed", A | {USAGE: {"cost": 9}}), continued=True) is None
    turns = [{"parts": [], "metadata": one | {"adk_invocation_id": one["adk_event_id"]}} for one in (A, B)]
    assert usage_of(task("completed", {}, artifacts=turns), continued=True) == Usage(20, 2)


def test_a_chained_gateways_total_replaces_what_it_passed_on():
    reported = {USAGE: Usage(100, 7, 0.5).to_json()}
    assert total(update(A), update(reported, "completed"), task("completed", A | reported)) == Usage(100, 7, 0.5)
    assert usage_of({"message": said(reported)}) == Usage(100, 7, 0.5)


@pytest.mark.parametrize(
    "more", [{"thoughtsTokenCount": 4}, {"totalTokenCount": 15}, {"thoughtsTokenCount": 3, "totalTokenCount": 15}]
)
def test_reasoning_is_output(more):
    assert total(update(call(10, 1, **more))) == Usage(10, 5)


def test_unknown_is_not_zero():
    assert total(update({}), task("completed", {})) is None
    assert total(update({"adk_usage_metadata": {"promptTokenCount": 3}})).to_json() == {"inputTokens": 3}
    assert total(update(call(0, 0))) == Usage(0, 0)
    assert read_usage({"inputTokens": -1, "outputTokens": True, "cost": 10**400}) is None
    assert sum_usage([None, Usage(1), Usage(2, cost=0.5)]) == Usage(3, None, 0.5)
    assert sum_usage([None]) is None


def test_damaged_figures_never_raise_or_go_below_zero():
    for metadata in damaged(call(10, 1, "a", totalTokenCount=11) | {USAGE: Usage(1, 2, 3).to_json()}):
        if isinstance(metadata, dict):
            assert all(
                figure >= 0
                for figure in (total(update(metadata), task("failed", metadata)) or Usage()).to_json().values()
            )


@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=6))
def test_repeats_and_the_folded_task_add_nothing(calls):
    events, fold = [], TaskFold()
    for number, (prompt, answer, repeats) in enumerate(calls):
        metadata = call(prompt, answer, f"event-{number}")
        events += [update(metadata, message=said(metadata))] * repeats
    for event in events:
        fold.apply(event)
    expected = Usage(sum(one[0] for one in calls), sum(one[1] for one in calls))
    assert total(*events) == total(*events, fold.reply()) == usage_of(fold.reply()) == expected
