"""Whatever users' code does with its request, its result or its cancellation stays within its own attempt."""

import asyncio
from datetime import date

import pytest

from gateway import Again, Failure, Gateway, Reason, SkillResult, Workflow
from tests.harness import eventually


class Own:
    type = "own"

    def __init__(self, execute):
        self._execute = execute

    async def execute(self, request):
        return await self._execute(request)


@pytest.fixture
async def library():
    async with Gateway({"defaults": {"retry": {"initial": 0.01}}}) as gateway:
        yield gateway


@pytest.mark.parametrize("how", ["handle", "caller", "deadline"])
async def test_a_step_that_catches_its_cancellation_does_not_keep_its_workflow_going(library, how, slow_clock):
    began, later = asyncio.Event(), []

    async def stubborn(request):
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "done anyway"

    library.register("first", stubborn)
    library.register("second", later.append)
    library._runtime.fleet.register("flow", Workflow(steps=[{"skill": "first"}, {"skill": "second"}]))
    slow_clock.until(began.is_set)
    if how == "handle":
        handle = library.start("flow")
        waiting, cancel = asyncio.create_task(handle.result()), handle.cancel
    else:
        waiting = asyncio.create_task(library.execute("flow", timeout=1 if how == "deadline" else None))
        cancel = waiting.cancel if how == "caller" else lambda: None
    await began.wait()
    cancel()
    with pytest.raises(asyncio.CancelledError if how == "caller" else Failure):
        await waiting
    assert later == []


async def test_an_error_raised_in_place_of_a_cancellation_is_not_retried(library):
    attempts = []

    async def stubborn(request):
        attempts.append(request.attempt)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise Failure(Reason.AGENT_UNAVAILABLE, "interrupted", again=Again.ANYWHERE) from None

    library.register("work", stubborn)
    handle = library.start("work")
    await eventually(lambda: attempts)
    handle.cancel()
    with pytest.raises(Failure) as raised:
        await handle.result()
    assert (raised.value.reason, raised.value.ran, attempts) == (Reason.CANCELED, True, [1])


async def test_each_attempt_gets_the_input_as_the_caller_sent_it(library):
    seen = []

    async def greedy(request):
        seen.append((request.payload["order"].pop("amount", 0), request.parts.pop(), request.metadata.pop("tag")))
        if request.attempt == 1:
            raise Failure(Reason.AGENT_UNAVAILABLE, "busy", again=Again.ANYWHERE)
        with pytest.raises(AttributeError):
            request.context_id = "mine"
        return "paid"

    library.register("pay", greedy)
    result = await library.execute("pay", payload={"order": {"amount": 50}}, parts=[{"text": "x"}], metadata={"tag": 1})
    assert (result.text, seen) == ("paid", [(50, {"text": "x"}, 1)] * 2)


async def test_a_cached_result_or_failure_gives_each_caller_its_own_ids(library):
    cached, failure = SkillResult("same", {"n": 1}), Failure(Reason.AGENT_UNAVAILABLE, "no")

    async def execute(request):
        if request.content:
            raise failure
        return cached

    library.register("cached", Own(execute))
    results = await asyncio.gather(*[library.execute("cached") for _ in range(3)])
    errors = await asyncio.gather(*[library.execute("cached", "fail") for _ in range(3)], return_exceptions=True)
    results[0].data["n"] = 2
    assert len({result.run_id for result in results} | {error.metadata["runId"] for error in errors}) == 6
    assert (cached, failure.metadata, failure.message) == (SkillResult("same", {"n": 1}), {}, "no")


@pytest.mark.parametrize("background", [False, True])
async def test_an_executors_result_is_made_json_or_else_is_a_clear_error(library, background):
    async def execute(request):
        return SkillResult(data={"on": date(2027, 1, 2) if request.content else object()})

    library.register("when", Own(execute))
    call = (lambda *args: library.start(*args).result()) if background else library.execute
    assert (await call("when", "date")).data == {"on": "2027-01-02"}
    with pytest.raises(Failure, match="crashed") as raised:
        await call("when")
    assert raised.value.ran


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_executor_that_crashes_may_have_run_and_is_not_tried_again(library, idempotent):
    calls = []

    async def crash(request):
        calls.append(request.attempt)
        raise KeyError("half-way")

    library.register("work", Own(crash), priority=1, idempotent=idempotent)
    library.register("work", calls.append, idempotent=idempotent)
    for _ in range(2):
        with pytest.raises(Failure) as raised:
            await library.execute("work", idempotency_key="k")
        assert (raised.value.reason, raised.value.ran, calls) == (Reason.INTERNAL_ERROR, True, [1])


async def test_a_queued_call_that_is_cancelled_gives_back_its_place(library):
    release, running = asyncio.Event(), []

    async def slow(request):
        running.append(request.content)
        await release.wait()
        return "done"

    library.register("work", slow, max_concurrency=1)
    first = asyncio.create_task(library.execute("work", "first"))
    await eventually(lambda: running)
    for _ in range(3):
        queued = [asyncio.create_task(library.execute("work", "queued")) for _ in range(10)]
        await eventually(lambda: len(library._runtime.active.by_id) == 11)
        for call in queued:
            call.cancel()
        assert {type(end) for end in await asyncio.gather(*queued, return_exceptions=True)} == {asyncio.CancelledError}
    # This one is cancelled in the very moment in which it is handed the slot.
    late = asyncio.create_task(library.execute("work", "queued"))
    await eventually(lambda: len(library._runtime.active.by_id) == 2)
    release.set()
    asyncio.get_running_loop().call_soon(late.cancel)
    await asyncio.gather(first, late, return_exceptions=True)
    assert (await library.execute("work", "last", timeout=5)).text == "done"
    assert running == ["first", "last"]


@pytest.mark.parametrize(
    "result",
    [
        SkillResult("text", {"a": 1}),
        SkillResult("summary", [1], artifacts=[{"artifactId": "result", "parts": [{"text": "long"}, {"data": 2}]}]),
        SkillResult("see the file", artifacts=[{"artifactId": "f", "parts": [{"raw": "AA=="}]}]),
        SkillResult("Which?", {"options": [1]}, "input-required", metadata={"turn": 1}),
        SkillResult.failed("why", {"exitCode": 3}, step="two"),
    ],
)
async def test_a_result_comes_out_as_it_was_returned_also_from_the_store(library, result):
    library.register("work", lambda request: result)
    for _ in range(2):
        got = await library.execute("work", idempotency_key="k")
        fields = ("text", "data", "state", "error")
        assert [getattr(got, name) for name in fields] == [getattr(result, name) for name in fields]
        assert (list(got.artifacts), got.metadata or None) == (list(result.artifacts), result.metadata)
