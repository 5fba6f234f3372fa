"""A2A's methods. They are written once, in 1.0; the 0.3 spelling of each translates on the way in and out."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError

from gateway.a2a.events import STATES, check_message, with_history
from gateway.a2a.hints import read_hints
from gateway.a2a.translate import METHODS_03, params_from_03, result_to_03, version_of
from gateway.core.codec import Json
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.dispatch.listener import Listener
from gateway.dispatch.records import held_task
from gateway.dispatch.run import Run
from gateway.dispatch.tasks import relay, reply_of
from gateway.server.a2a_params import A2AParams, Configuration, ListParams, SendParams, TaskParams
from gateway.server.call import Call, Method, Stream
from gateway.server.cards import card_for
from gateway.server.jsonrpc import invalid_params
from gateway.server.params import Hints, Params
from gateway.store import RunQuery

PATIENCE = 1.0
"""How long a caller who asked for no waiting waits for the agent's own task, before it gets one of the gateway's."""
LOCAL_PATIENCE = 0.05
_BLOCKING = Configuration()
Handler = Callable[[Call, Any, Json], Awaitable[Any]]


async def send(call: Call, params: SendParams, sent: Json) -> Json:
    """Sends a message, and answers with the agent's task or message."""
    configuration = params.configuration or _BLOCKING
    request = _request(call, params, sent)
    if configuration.return_immediately:
        request.waits = False
        listener = Listener()
        try:
            run = await call.runtime.dispatcher.start(request, listener)
            await _first_event(run, listener, PATIENCE)
        finally:
            listener.close()
        reply = run.snapshot() if run.outcome is None else await _final(run)
    else:
        reply = await _final(await call.runtime.dispatcher.start(request))
    return _trimmed(reply, configuration.history_length)


async def stream(call: Call, params: SendParams, sent: Json) -> Stream:
    """Sends a message, and streams the task's events."""
    request = _request(call, params, sent)
    request.waits = False
    length = (params.configuration or _BLOCKING).history_length

    async def events() -> Stream:
        listener = Listener()
        try:
            run = await call.runtime.dispatcher.start(request, listener)
            await _first_event(run, listener, None)
            async for batch in relay(run, listener):
                yield batch if length is None else [_trimmed(event, length) for event in batch]
        finally:
            listener.close()

    return events()


async def get(call: Call, params: TaskParams, sent: Json) -> Json:
    """Shows a task."""
    return with_history(await call.runtime.tasks.get(call.caller, params.id), params.history_length)


async def cancel(call: Call, params: TaskParams, sent: Json) -> Json:
    """Cancels a task."""
    return await call.runtime.tasks.cancel(call.caller, params.id)


async def subscribe(call: Call, params: TaskParams, sent: Json) -> Stream:
    """Streams a task as it stands, and then its events."""
    return call.runtime.tasks.follow(call.caller, params.id)


async def list_tasks(call: Call, params: ListParams, sent: Json) -> Json:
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
    return {"tasks": tasks, "nextPageToken": page.cursor or "", "pageSize": query.limit, "totalSize": page.total}


async def extended_card(call: Call, params: Params, sent: Json) -> Json:
    """Shows the card with everything that this caller may use."""
    if call.caller.anonymous:
        raise Failure(Reason.UNSUPPORTED_OPERATION, "This gateway has no callers, so its public card is complete.")
    await call.runtime.fleet.settled()
    card = card_for(call.runtime, call.http, call.caller)
    if card is None:
        raise Failure(Reason.NO_ROUTE, "There is no such agent or skill. skill.list shows every skill.")
    return card


def _request(call: Call, params: SendParams, sent: Json) -> SkillRequest:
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


async def _first_event(run: Run, listener: Listener, patience: float | None) -> None:
    """Wait until there is a task or an outcome to show. An executor with no tasks of its own will never name one."""
    waited, step = 0.0, LOCAL_PATIENCE
    while not await listener.ready(step):
        waited += step
        if (run.ran and not run.remote) or (patience is not None and waited >= patience):
            await run.hold()
        step = min(waited, 0.25) if patience else min(waited, 2)


async def _final(run: Run) -> Json:
    await run.wait()
    return reply_of(run)


def _trimmed(event: Json, length: int | None) -> Json:
    return {**event, "task": with_history(event["task"], length)} if length is not None and "task" in event else event


def in_both_versions(name: str, handler: Handler, model: type[Params], streams: bool = False) -> Mapping[str, Method]:
    async def in_v1(call: Call, params: Json) -> Any:
        asked = call.http.headers.get("A2A-Version")
        if asked and version_of(asked) is None:
            raise Failure(Reason.VERSION_NOT_SUPPORTED, "This gateway speaks A2A 1.0 and 0.3.")
        try:
            checked = model.model_validate(params)
        except ValidationError as error:
            raise invalid_params(error) from None
        return await handler(call, checked, params)

    async def in_v03(call: Call, params: Json) -> Any:
        try:
            params = params_from_03(name, params)
        except ValueError as error:
            raise Failure(Reason.INVALID_PARAMS, f"Invalid params. {error}.") from None
        result = await in_v1(call, params)
        return translated(result) if streams else result_to_03(name, result)

    async def translated(events: Stream) -> Stream:
        async with aclosing(events):
            async for batch in events:
                yield [result_to_03(name, event) for event in batch]

    in_v1.__doc__, in_v03.__doc__ = f"A2A 1.0. {handler.__doc__}", f"A2A 0.3. {handler.__doc__}"
    return {
        name: Method(in_v1, streams=streams, early_errors_as_events=False),
        METHODS_03[name]: Method(in_v03, streams=streams),
    }


METHODS = {
    **in_both_versions("SendMessage", send, SendParams),
    **in_both_versions("SendStreamingMessage", stream, SendParams, streams=True),
    **in_both_versions("GetTask", get, TaskParams),
    **in_both_versions("CancelTask", cancel, TaskParams),
    **in_both_versions("SubscribeToTask", subscribe, TaskParams, streams=True),
    **in_both_versions("ListTasks", list_tasks, ListParams),
    **in_both_versions("GetExtendedAgentCard", extended_card, A2AParams),
}
