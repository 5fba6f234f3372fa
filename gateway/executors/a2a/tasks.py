"""Reads and cancels of a task that is under way. Reads go on trying through an agent's short outage."""

import asyncio
import time

from gateway.core.codec import Json
from gateway.core.failure import Again, AgentError, Failure, Reason, task_is_gone
from gateway.core.request import SkillRequest
from gateway.executors.a2a.client import Client
from gateway.policy.retry import poll_delays
from gateway.transport import failures

OUTAGE_TIMEOUT = 30.0
_NOT_FOUND_TIMEOUT = 1.0
"""An agent may name a task a moment before it can show it."""
_CANCEL_TIMEOUT = 10.0
_USER_REFUSED = (Reason.UNAUTHENTICATED, Reason.FORBIDDEN)


async def fetch_task(client: Client, request: SkillRequest, task_id: str) -> Json:
    """The task, as soon as the agent will show it."""
    agent, began, delays = client.remote.agent, time.monotonic(), poll_delays()
    while True:
        try:
            return await client.task("GetTask", task_id, request)
        except (Failure, AgentError) as error:
            waited = time.monotonic() - began
            if isinstance(error, Failure) and error.reason is Reason.INVALID_AGENT_RESPONSE:
                raise
            if isinstance(error, Failure) and error.reason in _USER_REFUSED and not error.reached:
                failure = lost(agent, f"accepted the task, which goes on, but cannot be asked. {error.message}")
                failure.healthy, failure.metadata["running"] = True, "yes"
                raise failure from None
            if moved := await request.run.task_elsewhere():
                return moved
            if task_is_gone(error) and waited > _NOT_FOUND_TIMEOUT:
                raise lost(agent, "no longer has the task that it had accepted.") from None
            if waited > OUTAGE_TIMEOUT:
                detail = error.detail if isinstance(error, Failure) else f"error {error.error['code']}"
                failure = lost(agent, "accepted the task, and then could not be asked about it.", detail)
                failure.metadata["running"] = "yes"
                raise failure from None
        await asyncio.sleep(next(delays))


async def cancel_task(client: Client, request: SkillRequest, task_id: str) -> bool:
    """Whether the agent has had its say. It may have refused, or the task may have ended by itself first."""
    try:
        async with asyncio.timeout(_CANCEL_TIMEOUT):
            await client.task("CancelTask", task_id, request)
    except (Failure, TimeoutError):
        return False
    except AgentError as answer:
        return bool(answer.error["code"] != Reason.INTERNAL_ERROR)
    return True


def lost(agent: str, why: str, detail: str | None = None) -> Failure:
    """The agent took the message, and what came of it cannot be learnt."""
    failure = failures.interrupted(agent, f"{why} The message was not sent again.", detail)
    failure.again = Again.NOWHERE
    return failure
