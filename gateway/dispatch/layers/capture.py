"""Keeps a request for debugging. `runs.records.conclude` adds what came of it, or drops it."""

from collections.abc import Awaitable

from gateway.core.result import Answer
from gateway.dispatch.job import Job, Next
from gateway.runs.stored_call import pack_request


def capture(job: Job, proceed: Next, *, always: bool) -> Awaitable[Answer]:
    record, task = job.run.record, job.plan.task
    # No guard sees what a hidden step is sent or says, and the answer to a call for consent may be a credential.
    if not (job.call.resumes or record.hidden or (task and task.state == "auth-required")):
        record.capture = {"request": pack_request(job.call), "always": always}
    return proceed(job)
