"""Which task and context ids a run's caller knows, which its agent knows, and when they go on record."""

from gateway.core.caller import Caller
from gateway.core.record import RunRecord
from gateway.core.trace import is_name, new_id


class Ids:
    """The caller gets the agent's own ids, unless it had to be given some before the agent named any."""

    __slots__ = ("_caller", "_record", "claimed", "shown")

    def __init__(self, record: RunRecord, caller: Caller) -> None:
        self._record = record
        self._caller = caller
        self.shown = False
        """Whether the caller may have seen the ids, which from then on cannot change."""
        self.claimed = False
        """Whether the store has the agent's ids."""

    def continue_task(self, task: RunRecord) -> None:
        record = self._record
        record.agent, record.holder = task.agent, task.holder
        record.task_id, record.remote_task = task.task_id or task.id, task.remote_task
        self.use_context(task.context_id, task.remote_context)

    def drop_task(self) -> None:
        """A new attempt owes nothing to the task of the last."""
        self._record.remote_task = self._record.context_key = None
        if not self.shown:
            self._record.task_id = None

    def use_context(self, known_as: str | None, remote: str | None) -> None:
        self._record.remote_context = remote
        if not self.shown:
            self._record.context_id = known_as

    def use_own(self, asked_context: str | None) -> None:
        record = self._record
        record.task_id = record.task_id or record.id
        record.context_id = record.context_id or asked_context or new_id()

    def acknowledge(self, task_id: str | None, context_id: str | None) -> None:
        """The agent has taken the message, under these ids, and so has the conversation from now on."""
        record = self._record
        if task_id and task_id != record.remote_task:
            record.remote_task = task_id
            if not self.shown:
                record.task_id = task_id if is_name(task_id) else record.id
        if context_id and context_id != record.remote_context:
            self.use_context(context_id if is_name(context_id) else new_id(), context_id)
        # Filed under the agent's own id where the caller has that, so that it changes hands if the id is issued again.
        if record.remote_context and record.context_id:
            same = record.context_id == record.remote_context
            record.context_key = record.context_id if same else self._caller.scoped(record.context_id)
