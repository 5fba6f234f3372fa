"""What is checked. Each scenario gets a caller, the agent behind it, and a tag that no other message has."""

import asyncio
import base64
import json
from collections import Counter
from dataclasses import dataclass

from tests.interop.callers import CallError

AWKWARD = 'é 🙂 "q" \\ \u2028 <b>'
DATA = {"count": 3, "ratio": 0.1, "large": 2**53 - 1, "nested": [{"none": None, "yes": True, "digits": "7"}]}
FILE = {"raw": base64.b64encode(bytes(range(256))).decode(), "filename": "all.bin", "mediaType": "image/x-test"}
DEADLINE_EXCEEDED = -31003


@dataclass
class Agent:
    name: str
    url: str
    streams: bool
    printed: Counter[str]

    async def did(self, line: str) -> None:
        """Waits for the agent to print the line."""
        for _ in range(250):
            if self.printed[line]:
                return
            await asyncio.sleep(0.02)
        raise AssertionError(f"the agent never printed {line!r}")


def expect(outcome, **wanted):
    found = {name: getattr(outcome, name) for name in wanted}
    assert found == wanted, f"wanted {wanted}, got {outcome}"


async def echo(caller, agent, tag):
    text = f"echo {tag} {AWKWARD}"
    expect(await caller.send(text, data=DATA, file=FILE), state="completed", text=text, data=DATA, files=[FILE])
    await agent.did(f"ran {text}")


async def integers(caller, agent, tag):
    """3 equals 3.0 in Python, so this compares the JSON."""
    data = (await caller.send(f"echo {tag}", data=DATA)).data
    assert json.dumps(data, sort_keys=True) == json.dumps(DATA, sort_keys=True), f"got {data}"


async def chunks(caller, agent, tag):
    text = f"chunks {tag} {AWKWARD}"
    outcome = await caller.send(text)
    expect(outcome, state="completed", text=text)
    if caller.streaming and agent.streams:
        assert outcome.events > len(text), f"{len(text)} chunks came as {outcome.events} events"


async def bare_message(caller, agent, tag):
    expect(await caller.send(f"message {tag}"), state="completed", text=f"message {tag}")


async def question(caller, agent, tag):
    asked = await caller.send(f"ask {tag}")
    expect(asked, state="input-required", text="Which colour?")
    answered = await caller.send(f"teal {tag}", ids=asked.ids)
    expect(answered, state="completed", text=f"ask {tag}: teal {tag}", ids=asked.ids)


async def failure(caller, agent, tag):
    outcome = await caller.send(f"fail {tag}")
    expect(outcome, state="failed")
    assert "Out of paint." in outcome.text, f"got {outcome}"


async def get(caller, agent, tag):
    sent = await caller.send(f"chunks {tag}")
    expect(await caller.get(sent), state="completed", text=f"chunks {tag}", ids=sent.ids)


async def cancel(caller, agent, tag):
    """A streaming caller drops its connection after the first event, which must leave the task running."""
    task = await caller.send(f"slow {tag}", wait=False)
    await agent.did(f"ran slow {tag}")
    running = await caller.get(task)
    assert running.state in ("submitted", "working"), f"got {running}"
    expect(await caller.cancel(task), state="canceled", ids=task.ids)
    await agent.did(f"canceled slow {tag}")
    expect(await caller.get(task), state="canceled")


async def deadline(caller, agent, tag):
    try:
        outcome = await caller.send(f"slow {tag}", timeout=1.5)
    except CallError as error:
        assert error.args[0]["code"] == DEADLINE_EXCEEDED, f"got {error}"
    else:
        raise AssertionError(f"got {outcome}")
    # An agent that cannot stream has not told the gateway an id to cancel.
    await agent.did(f"{'canceled' if agent.streams else 'ran'} slow {tag}")


async def hang_up(caller, agent, tag):
    call = asyncio.create_task(caller.send(f"slow {tag}"))
    try:
        await agent.did(f"ran slow {tag}")
    finally:
        call.cancel()
    await agent.did(f"canceled slow {tag}")


def for_skill_methods(agent: Agent) -> list:
    scenarios = [echo, chunks, bare_message, question, failure, deadline]
    if agent.streams:
        scenarios.append(hang_up)
    # a2a-sdk 1.x holds every number as a float, so it has no integers for the gateway to keep.
    if not agent.name.startswith("py1"):
        scenarios.append(integers)
    return scenarios


FOR_AGENT_ADDRESS = [echo, chunks, bare_message, question, failure, get, cancel]
FOR_SKILL_ADDRESS = [echo, question, cancel]
