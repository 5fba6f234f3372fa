"""Guards see a request before any agent does, and an answer before anyone else does.

An answer has two ways out, and both are here: up through this layer, while the run's events are withheld, and through
`screen`, when its task is read from the agent later.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gateway.a2a.changes import SETTLED, state_of
from gateway.a2a.results import status
from gateway.core.codec import Json
from gateway.core.directory import Directory
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.message import Message, message_of_send
from gateway.core.record import RunRecord
from gateway.core.result import Answer
from gateway.dispatch.job import Job, Next
from gateway.executors import Host
from gateway.guards.content import without_progress
from gateway.guards.guard import Guard, Refusal
from gateway.guards.settings import GuardSettings, Side
from gateway.runs.held import lineage
from gateway.runs.remote import Asker, CallerOf, Read
from gateway.runs.run import Run

_OWN_METADATA = frozenset({"ran", "running", "agent", "step", "attempts", "runId", "correlationId", "taskId"})


class Guards:
    def __init__(
        self, settings: Mapping[str, GuardSettings], host: Host, directory: Directory, caller_of: CallerOf
    ) -> None:
        self._guards = [Guard(name, entry, host) for name, entry in settings.items()]
        self._store = host.store
        self._directory = directory
        self._caller_of = caller_of

    async def apply(self, job: Job, proceed: Next) -> Answer:
        inherited = [name for earlier in job.plan.earlier() for name in await self._left_by(earlier, job.run)]
        guards = [guard for guard in self._guards if guard.name in inherited or job.within(guard.settings)]
        return await (self._guarded(job, proceed, guards) if guards else proceed(job))

    async def _left_by(self, earlier: RunRecord, run: Run) -> set[str]:
        """The guards of a run that this one continues, and of the flows that hid it, unless they hide this one too."""
        names, hiding = set(earlier.guards or ()), set[str]()
        while earlier.hidden:
            if (flow := await self._store.run(earlier.parent_id or "")) is None:
                hiding = {guard.name for guard in self._guards}
                break
            hiding.update(flow.guards or ())
            earlier = flow
        return names | hiding.difference(*[above.record.guards or () for above in lineage(run)[1:]])

    async def screen(self, record: RunRecord, asker: Asker | None, read: Read) -> Json:
        """Read or cancel a task at its agent, and give it as the caller may see it. Raises Failure or AgentError."""
        if asker and asker.metadata and (inbound := self._of_task(record, "request")):
            metadata = None  # what is refused is left out, since a cancel must still arrive
            with suppress(Refusal):
                metadata = (await _check(inbound, "request", {"metadata": asker.metadata}, record, None))["metadata"]
            asker = asker._replace(metadata=metadata)
        guards = self._of_task(record, "answer")
        try:
            task = await read(record, asker)
        except (Failure, AgentError) as error:
            if guards:
                raise await _guarded_error(guards, error, record, None) from None
            raise
        if not guards:
            return task
        ids = {"taskId": task["id"], "contextId": task.get("contextId", "")}
        bare = {"id": task["id"], "contextId": ids["contextId"]}
        if state_of(task) not in SETTLED:
            return {**bare, "status": status(state_of(task), [], ids, record.started)}
        try:
            shown: Json = (await _check(guards, "answer", without_progress({"task": task}), record, None))["task"]
        except Refusal as refusal:
            if refusal.failed:
                raise _failure(refusal, ran=True) from None
            return {**bare, "status": status("failed", [{"text": str(refusal)}], ids, record.ended or record.started)}
        return shown

    def _of_task(self, record: RunRecord, side: Side) -> list[Guard]:
        """Those that applied to the run, and any that the file has had for it since."""
        caller, agent = self._caller_of(record), self._directory.registry.agents.get(record.agent or "")
        return [
            guard
            for guard in self._guards
            if side in guard.settings.on
            if guard.name in (record.guards or ())
            or (agent and guard.settings.covers(caller, [record.skill], [agent], targeted=False))
        ]

    async def _guarded(self, job: Job, proceed: Next, guards: list[Guard]) -> Answer:
        run, record = job.run, job.run.record
        record.guards = [guard.name for guard in guards]
        inbound = [guard for guard in guards if "request" in guard.settings.on]
        if inbound and not (job.call.resumes or job.call.held):
            sent = _params(job.call.message)
            try:
                params = await _check(inbound, "request", sent, record, run)
            except Refusal as refusal:
                raise _failure(refusal, ran=False) from None
            if params is not sent:
                job = job._replace(call=job.call._replace(message=_message(params, job.call.message)))
        outbound = [guard for guard in guards if "answer" in guard.settings.on]
        if not outbound:
            return await proceed(job)
        run.events.withheld = True
        try:
            answer = await proceed(job)
        except Failure as failure:
            await _pass_detail(outbound, run)
            raise await _guarded_error(outbound, failure, record, run) from None
        await _pass_detail(outbound, run)
        try:
            return Answer(await _check(outbound, "answer", without_progress(answer.reply), record, run), answer.own)
        except Refusal as refusal:
            raise _failure(refusal, ran=run.ran) from None


async def _check(guards: Sequence[Guard], side: Side, content: Json, record: RunRecord, run: Run | None) -> Json:
    """Each guard sees what the one before it let through. What they do goes on the run's timeline."""
    for guard in guards:
        action = None
        try:
            checked = await guard.check(side, content, record, run.call.origin.lease if run else None)
            action, content = None if checked is content else "changed", checked
        except Refusal as refusal:
            action = "failed" if refusal.failed else "refused"
            raise
        finally:
            if run and action:
                entry = {"kind": "guard", "at": run.elapsed(), "guard": guard.name, "on": side, "action": action}
                record.timeline.append(entry)
    return content


async def _pass_detail(guards: Sequence[Guard], run: Run) -> None:
    if run.observed.detail:
        with suppress(Refusal):
            checked = await _check(guards, "answer", {"error": {"message": run.observed.detail}}, run.record, run)
            if run.parent and run.record.hidden:
                run.parent.explain(checked["error"]["message"])
            else:
                run.record.detail = checked["error"]["message"]


async def _guarded_error(
    guards: Sequence[Guard], error: Failure | AgentError, record: RunRecord, run: Run | None
) -> Failure | AgentError:
    """An error may quote the agent. It keeps its code whatever the guards say, since that tells whether work ran."""
    said = error.error if isinstance(error, AgentError) else {"message": error.message, "data": error.metadata}
    if isinstance(error, Failure):
        said["data"] = {key: value for key, value in error.metadata.items() if key not in _OWN_METADATA}
    try:
        checked = (await _check(guards, "answer", {"error": said}, record, run))["error"]
    except Refusal as refusal:
        checked = {"code": said.get("code"), "message": str(refusal)}
    if isinstance(error, AgentError):
        return AgentError(checked)
    failure = error.copy()
    failure.message = checked["message"]
    failure.args = (failure.message,)
    failure.metadata = {key: error.metadata[key] for key in _OWN_METADATA & error.metadata.keys()} | checked.get(
        "data", {}
    )
    return failure


def _failure(refusal: Refusal, ran: bool) -> Failure:
    return Failure(Reason.REFUSED, str(refusal), ran=ran, healthy=True, metadata={"guard": refusal.guard})


def _params(message: Message) -> Json:
    envelope = message.envelope or {"message": {}}
    params = {**envelope, "message": {**envelope["message"], "parts": list(message.parts)}}
    return {**params, "metadata": message.metadata} if message.metadata else params


def _message(params: Json, original: Message) -> Message:
    changed = message_of_send(params)
    return original._replace(
        parts=changed.parts, metadata=changed.metadata, envelope=original.envelope and changed.envelope
    )
