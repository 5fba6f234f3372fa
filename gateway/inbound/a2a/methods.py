"""A2A's methods for messages, tasks and the extended card."""

import asyncio
from contextlib import closing, nullcontext, suppress

from pydantic import ValidationError

from gateway.a2a.changes import SETTLED, state_of
from gateway.a2a.events import STATES, check_message, with_history
from gateway.a2a.hints import read_hints
from gateway.a2a.translate import V1
from gateway.core.codec import Json
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.dispatch.listener import Listener
from gateway.dispatch.records import held_task
from gateway.dispatch.run import Run
from gateway.dispatch.tasks import relay, reply_of
from gateway.inbound.a2a.card_format import with_v03_fields
from gateway.inbound.a2a.cards import card_for
from gateway.inbound.a2a.params import A2AParams, Configuration, ListParams, SendParams, TaskParams
from gateway.inbound.a2a.versions import Sent, in_both_versions
from gateway.inbound.errors import invalid_params
from gateway.inbound.jsonrpc.params import Hints, Params
from gateway.inbound.request import Invocation, Stream
from gateway.store import RunQuery

PATIENCE = 1.0
"""How long a caller who asked for no waiting waits for the agent's own task, before it gets one of the gateway's."""
CHAIN_PATIENCE = 5.0
LOCAL_PATIENCE = 0.05
"""An executor with no tasks of its own will never name one, so it gets only the time for a quick answer."""
_BLOCKING = Configuration()


async def send(call: Invocation, params: SendParams, sent: Sent) -> Json:
    """Sends a message, and answers with the agent's task or message."""
    configuration = params.configuration or _BLOCKING
    request = _request(call, params, sent.params)
    request.waits = not configuration.return_immediately
    run = await _start(call, request, configuration, sent.version, None)
    if request.waits or run.outcome is not None:
        await call.runtime.dispatcher.wait(run, request)
        reply = reply_of(run)
    else:
        reply = run.snapshot()
    if not (request.waits or run.whole) and "task" in reply and state_of(reply["task"]) in SETTLED:
        with suppress(Failure, AgentError):
            reply = {"task": await call.runtime.tasks.show(run.record)}
    return _trimmed(reply, configuration.history_length)


async def stream(call: Invocation, params: SendParams, sent: Sent) -> Stream:
    """Sends a message, and streams the task's events."""
    configuration = params.configuration or _BLOCKING
    request = _request(call, params, sent.params)
    request.waits = False
    length = configuration.history_length

    async def events() -> Stream:
        listener = Listener()
        try:
            run = await _start(call, request, configuration, sent.version, listener)
            async for batch in relay(run, listener):
                yield batch if length is None else [_trimmed(event, length) for event in batch]
        finally:
            listener.close()

    return events()


async def get(call: Invocation, params: TaskParams, sent: Sent) -> Json:
    """Shows a task."""
    return with_history(await call.runtime.tasks.get(call.caller, params.id), params.history_length)


async def cancel(call: Invocation, params: TaskParams, sent: Sent) -> Json:
    """Cancels a task."""
    return await call.runtime.tasks.cancel(call.caller, params.id)


async def subscribe(call: Invocation, params: TaskParams, sent: Sent) -> Stream:
    """Streams a task as it stands, and then its events."""
    return call.while_allowed(call.runtime.tasks.follow(call.caller, params.id))


async def list_tasks(call: Invocation, params: ListParams, sent: Sent) -> Json:
    """Lists the caller's tasks, from the gateway's own records."""
    state = STATES[params.status] if params.status else "unknown"
    query = RunQuery(
        caller=call.caller.name,
        skill=call.http.match_info.get("skill"),
        agent=call.http.match_info.get("agent") or params.tenant or None,
        state=None if state == "unknown" else state,
        context_id=params.context_id or None,
        updated_after=params.status_timestamp_after.timestamp() if params.status_timestamp_after else None,
        tasks=True,
        limit=params.page_size or 50,
        cursor=params.page_token or None,
    )

    async def shown(record: RunRecord) -> Json:
        task = held_task(record, None)
        if params.include_artifacts or params.history_length:
            with suppress(Failure, AgentError):
                task = await call.runtime.tasks.get(call.caller, task["id"])
        task = with_history(task, params.history_length or 0)
        return task if params.include_artifacts else {key: task[key] for key in task if key != "artifacts"}

    page = await call.runtime.runs.page(query)
    tasks = await asyncio.gather(*map(shown, sorted(page.runs, key=lambda run: -(run.ended or run.started))))
    return {"tasks": tasks, "nextPageToken": page.cursor or "", "pageSize": len(tasks), "totalSize": page.total}


async def extended_card(call: Invocation, params: Params, sent: Sent) -> Json:
    """Shows the card with everything that this caller may use."""
    if call.caller.anonymous:
        raise Failure(Reason.UNSUPPORTED_OPERATION, "This gateway has no callers, so its public card is complete.")
    await call.runtime.fleet.settled()
    card = card_for(call.runtime, call.http, call.caller)
    if card is None:
        raise Failure(Reason.NO_ROUTE, "There is no such agent or skill. skill.list shows every skill.")
    return card if sent.version == V1 else with_v03_fields(card)


def _request(call: Invocation, params: SendParams, sent: Json) -> SkillRequest:
    message = params.message
    try:
        check_message(message)
        hints = read_hints(sent)
        request = Hints.model_validate(hints).fill(call.new_request()) if hints else call.new_request()
    except ValidationError as error:
        raise invalid_params(error) from None
    except ValueError as error:
        raise Failure(Reason.INVALID_PARAMS, f"Invalid params. {error}.") from None
    request.send = sent
    request.agent = request.agent or params.tenant or None
    request.task_id, request.context_id = message.get("taskId") or None, message.get("contextId") or None
    request.references = message.get("referenceTaskIds") or ()
    if len(request.references) > 100 or (request.context_id and not request.context_id.isprintable()):
        raise Failure(Reason.INVALID_PARAMS, "Invalid params. contextId is printable, and references at most 100.")
    # For executors that do not speak A2A.
    texts, others = [], []
    for part in message["parts"]:
        if part.get("text") is not None:
            texts.append(part["text"])
        elif not request.payload and isinstance(part.get("data"), dict):
            request.payload = part["data"]
        else:
            others.append(part)
    request.content, request.parts = "\n".join(texts), others
    return request


async def _start(
    call: Invocation, request: SkillRequest, configuration: Configuration, version: str, reader: Listener | None
) -> Run:
    """Start the run. Unless the caller only waits for its end, there is a task or an outcome when this returns."""
    runtime, inline = call.runtime, configuration.task_push_notification_config
    webhook = None if inline is None else runtime.pushes.check(inline, version)
    if request.waits and webhook is None:
        return await runtime.dispatcher.start(request)

    chained = bool(request.path)

    async def begin() -> Run | Failure:
        try:
            with nullcontext(reader) if reader else closing(Listener()) as listener:
                run = await runtime.dispatcher.start(request, listener)
                await _first_event(run, listener, immediate=not (reader or request.waits), chained=chained)
            if webhook and run.record.task_id:
                await runtime.pushes.add_inline(run, webhook, version)
        except Failure as failure:
            return failure
        return run

    # A webhook is for the very caller who does not stay.
    begun = await (asyncio.shield(runtime.background.spawn(begin())) if webhook else begin())
    if isinstance(begun, Failure):
        raise begun
    return begun


async def _first_event(run: Run, listener: Listener, immediate: bool, chained: bool) -> None:
    """Wait for the agent's own task where the caller can afford to, and else give it one of the gateway's."""
    waited, step = 0.0, LOCAL_PATIENCE
    while not await listener.ready(step):
        waited += step
        # An outer gateway cannot cancel a call until it has a task id for it, and waits only so long for one.
        wanted = immediate or (chained and (not run.ran or waited >= CHAIN_PATIENCE))
        if (run.ran and not run.remote) or (wanted and waited >= PATIENCE):
            await run.hold()
        step = min(waited, 0.25 if waited < PATIENCE else 1)


def _trimmed(event: Json, length: int | None) -> Json:
    return {**event, "task": with_history(event["task"], length)} if length is not None and "task" in event else event


METHODS = {
    **in_both_versions("SendMessage", send, SendParams),
    **in_both_versions("SendStreamingMessage", stream, SendParams, streams=True),
    **in_both_versions("GetTask", get, TaskParams),
    **in_both_versions("CancelTask", cancel, TaskParams),
    **in_both_versions("SubscribeToTask", subscribe, TaskParams, streams=True),
    **in_both_versions("ListTasks", list_tasks, ListParams),
    **in_both_versions("GetExtendedAgentCard", extended_card, A2AParams),
}
