"""Replies as real frameworks write them, and replies that cannot be trusted."""

import json

import pytest

from gateway.executors.a2a import exchange
from tests import fake_agent as fake
from tests.harness import RpcError, message

THOUGHT = {"text": "The user seems lost. ", "metadata": {"adk_thought": True}}
IDS = {"taskId": "t", "contextId": "c"}
OPENING = fake.result(
    {"task": {"kind": "task", "id": "t", "contextId": "c", "status": {"state": "TASK_STATE_SUBMITTED"}}}
)


def said(text, role="ROLE_AGENT"):
    return {"kind": "message", "messageId": "m", "role": role, "parts": [{"kind": "text", "text": text}]}


def flat_status(state, **status):
    return fake.result({**IDS, "kind": "status-update", "status": {"state": f"TASK_STATE_{state}", **status}})


def flat_artifact(*parts, last=True, **artifact):
    artifact = {"artifactId": "a", "parts": parts, **artifact}
    return fake.result({**IDS, "kind": "artifact-update", "artifact": artifact, "lastChunk": last})


def keep_no_artifacts(worker, *history):
    """As LangGraph's server shows a finished task."""
    status = {"state": "TASK_STATE_COMPLETED", "message": said("Task completed successfully")}
    worker.tasks["t"] = {"id": "t", "contextId": "c", "status": status, "history": list(history)}


def envelope(text):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": said(text)}).encode()


async def test_a_stream_that_mixes_the_versions_gives_its_answer(gateway, worker):
    keep_no_artifacts(worker)
    worker.queue(OPENING, flat_artifact({"kind": "text", "text": "It is 42."}), flat_status("COMPLETED"))
    assert (await gateway.execute())["text"] == "It is 42."


async def test_a_graphs_interrupt_is_the_question(gateway, worker):
    interrupt = flat_artifact({"kind": "data", "data": {"id": "i", "value": "Which city?"}}, name="Interrupt")
    worker.queue(OPENING, interrupt, flat_status("INPUT_REQUIRED", message=said("")))
    result = await gateway.execute()
    assert (result["state"], result["text"]) == ("input-required", "Which city?")


async def test_after_a_break_the_stock_sentence_is_not_the_answer(gateway, worker):
    keep_no_artifacts(worker, said("?", "ROLE_USER"), said("Let me look."), said("It is 42."))
    worker.queue(OPENING, fake.reset())
    assert (await gateway.execute())["text"] == "It is 42."


async def test_an_unreadable_event_is_an_error_that_says_where(gateway, worker):
    keep_no_artifacts(worker)
    worker.queue(OPENING, flat_artifact({"text": ["secret"]}), flat_status("COMPLETED"))
    error = await gateway.error("skill.execute", skill="echo")
    assert (error.reason, error.ran) == ("INVALID_AGENT_RESPONSE", "perhaps")
    assert "artifact.parts[0].text must be a string" in error.message and "secret" not in error.message


async def test_an_event_under_a_misspelt_field_is_not_skipped(gateway, worker):
    worker.queue(fake.result(said("It ")), fake.raw(b"  data: " + envelope("is 42.") + b"\n\n"))
    assert (await gateway.error("skill.execute", skill="echo")).reason == "INVALID_AGENT_RESPONSE"


async def test_an_unreadable_event_is_made_up_for_by_a_task_that_has_its_artifacts(gateway, worker):
    worker.queue(fake.artifact("a", id="x"), fake.result({"odd": 1}), fake.artifact("b", id="x", append=True))
    assert (await gateway.execute())["text"] == "ab"


async def test_half_an_artifact_that_the_agent_does_not_keep_is_no_answer(gateway, worker):
    keep_no_artifacts(worker)
    worker.queue(OPENING, flat_artifact({"text": "It "}, last=False), fake.reset())
    assert (await gateway.error("skill.execute", skill="echo")).reason == "OUTCOME_UNKNOWN"


@pytest.mark.parametrize("texts", [["It ", "is ", "42."], ["", "It is ", "42."], ["It", "It is", "It is 42."]])
async def test_a_stream_of_messages_is_read_to_its_end(gateway, worker, texts):
    worker.always(*(fake.result(said(text)) for text in texts))
    assert (await gateway.execute())["text"] == "It is 42."
    events = await gateway.stream("skill.stream", skill="echo")
    told = [event["text"] for event in events[1:] if event["text"] and "artifactId" not in event]
    assert told == [*filter(None, texts), "It is 42."]
    assert "It is 42." in json.dumps(await gateway.stream("SendStreamingMessage", message=message()))


@pytest.mark.parametrize("state", ["TASK_STATE_WORKING", "TASK_STATE_COMPLETED"])
async def test_messages_that_end_a_tasks_stream_are_one_answer(gateway, worker, state):
    worker.tasks["t"] = {"id": "t", "status": {"state": state}, "history": [said("?", "ROLE_USER")]}
    worker.queue(OPENING, *(fake.result(said(text)) for text in ("It ", "is ", "42.")))
    assert (await gateway.execute())["text"] == "It is 42."


async def test_the_first_words_of_an_answer_that_the_agent_does_not_keep_are_no_answer(gateway, worker):
    worker.tasks["t"] = {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}}
    worker.queue(OPENING, flat_status("WORKING", message=said("It ")), fake.reset())
    assert (await gateway.error("skill.execute", skill="echo")).reason == "OUTCOME_UNKNOWN"


async def test_a_stream_of_messages_that_breaks_is_no_answer(gateway, worker):
    worker.queue(fake.result(said("It ")), fake.reset())
    assert (await gateway.error("skill.execute", skill="echo")).reason == "OUTCOME_UNKNOWN"


async def test_reasoning_stays_out_of_the_text_and_keeps_its_mark(gateway, worker):
    worker.queue(fake.progress(THOUGHT), fake.artifact(THOUGHT, "Turn left."))
    _, *progress, result = await gateway.stream("skill.stream", skill="echo")
    assert [(event["text"], event["parts"]) for event in progress] == [("", [THOUGHT]), ("Turn left.", [THOUGHT])]
    assert result["text"] == "Turn left."


async def test_a_result_has_the_tasks_metadata_and_the_whole_question(gateway, worker):
    call = {"data": {"id": "1", "name": "adk_request_confirmation"}, "metadata": {"adk_type": "function_call"}}
    worker.queue(fake.status("input-required", call, metadata={"cost": 3}))
    result = await gateway.execute()
    assert (result["metadata"], result["message"]["parts"]) == ({"cost": 3}, [call])


@pytest.mark.parametrize(
    "step",
    [
        fake.raw(b"data: " + envelope("ok")),
        fake.raw(b"data: " + envelope("ok") + b"\r\n"),
        fake.raw(b"data: " + envelope("ok") + b"\n\ndata: [DONE]\n\n"),
        fake.raw(b"data: " + envelope("ok") + b"\n\n", "application/json"),
        fake.raw(json.dumps(json.loads(envelope("ok")), indent=2).encode()),
        fake.raw(envelope("ok"), "text/plain"),
        fake.raw(b"data: " + json.dumps(said("ok")).encode() + b"\n\n"),
    ],
)
async def test_loose_framing_is_read(gateway, worker, step):
    worker.queue(step)
    assert (await gateway.execute())["text"] == "ok"


async def test_a_stream_that_ends_inside_an_event_is_no_answer(gateway, worker):
    worker.queue(fake.result(said("It ")), fake.raw(b"data: " + envelope("is 42.")[:-9]))
    assert (await gateway.error("skill.execute", skill="echo")).reason == "OUTCOME_UNKNOWN"


@pytest.mark.parametrize(
    "step",
    [
        fake.http(200, body='{"jsonrpc": "2.0", "id": 1, "error": "Out of paint."}'),
        fake.http(200, body='{"error": {"message": "Out of paint."}}'),
        fake.http(200, body='{"error": {"code": "E_PAINT", "message": "Out of paint."}, "result": {}}'),
        fake.http(200, body='{"detail": [{"msg": "Out of paint."}]}'),
        fake.http(500, body='{"jsonrpc": "2.0", "error": {"code": "-32000", "message": "Out of paint."}}'),
        fake.http(400, body='data: {"error": {"code": -32602, "message": "Out of paint."}}\n\n'),
        fake.raw(b'{"error": {"code": -32603, "message": "Out of paint."}}'),
        fake.raw(b"event: error\ndata: Out of paint.\n\n"),
    ],
)
async def test_an_error_of_any_shape_is_a_failed_result_with_its_words(gateway, worker, step):
    worker.queue(step)
    result = await gateway.execute()
    assert (result["state"], result["error"]["message"], len(worker.sends)) == ("failed", "Out of paint.", 1)


async def test_the_words_of_an_http_error_reach_the_caller(gateway, worker):
    worker.queue(fake.http(500, body='{"error": "Out of paint."}'))
    error = await gateway.error("skill.execute", skill="echo")
    assert error.reason == "OUTCOME_UNKNOWN" and "Out of paint." in error.message


@pytest.mark.parametrize(
    "refusal",
    [
        fake.rpc_error(-32601, "Method not found"),
        fake.rpc_error(-32004, "Streaming is not supported", form="event"),
        fake.http(404, body='{"error": {"code": -32601, "message": "Method not found"}}'),
    ],
)
async def test_an_agent_that_only_claims_to_stream_is_sent_to_plainly_from_then_on(gateway, worker, refusal):
    worker.queue(refusal)
    assert [(await gateway.execute())["text"] for _ in range(2)] == ["hello", "hello"]
    assert [call.name for call in worker.sends] == ["SendStreamingMessage", "SendMessage", "SendMessage"]


async def test_reading_the_same_card_again_does_not_bring_streaming_back(gateway, worker):
    worker.queue(fake.rpc_error(-32601, "Method not found"))
    await gateway.execute()
    for endpoint in next(iter(gateway.runtime.fleet.registry.agents.values())).endpoints:
        await endpoint.probe()
    await gateway.execute()
    assert worker.sends[-1].name == "SendMessage"


async def test_method_not_found_after_work_has_begun_is_not_sent_again(gateway, worker):
    worker.queue(fake.ack(), fake.rpc_error(-32601, form="data"))
    assert ((await gateway.execute())["state"], len(worker.sends)) == ("failed", 1)


@pytest.mark.parametrize(
    "snapshot",
    [
        lambda text: flat_artifact({"text": text}),
        lambda text: flat_status("WORKING", message=said(text)),
        lambda text: fake.result(said(text)),
    ],
)
async def test_growing_snapshots_count_as_one_answer(gateway, worker, snapshot):
    text = "".join(f"{number:99} " for number in range(1000))
    steps = [snapshot(text[:end]) for end in range(100, len(text) + 1, 100)]
    assert len(text) * len(steps) / 2 > exchange.MAX_BYTES
    worker.queue(*steps, flat_status("COMPLETED"))
    assert (await gateway.execute())["text"] == text


@pytest.mark.parametrize("method", ["skill.execute", "skill.stream"])
@pytest.mark.parametrize("kept", ["It is 42.", None])
async def test_content_under_another_tasks_id_is_made_up_for_by_the_stored_task_or_is_an_error(
    gateway, worker, method, kept
):
    artifacts = [{"artifactId": "a", "parts": [{"text": kept}]}] if kept else []
    worker.tasks["t"] = {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_COMPLETED"}}
    worker.tasks["t"]["artifacts"] = artifacts
    stray = {"taskId": "u", "contextId": "c", "artifact": {"artifactId": "a", "parts": [{"text": "42."}]}}
    chunks = flat_artifact({"text": "It is "}), fake.event({"artifactUpdate": stray})
    worker.queue(OPENING, *chunks, flat_status("COMPLETED"))
    if kept:
        assert (await gateway.stream(method, skill="echo"))[-1]["text"] == kept
    else:
        with pytest.raises(RpcError, match=r"another task's id.*INVALID_AGENT_RESPONSE"):
            await gateway.stream(method, skill="echo")
