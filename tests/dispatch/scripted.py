"""An executor and a store that do as a test says, for calls that are handed straight to the dispatcher."""

import asyncio
import time
from collections import Counter

from gateway import Again, Failure, Reason
from gateway.core.call import Call, local_origin
from gateway.core.caller import ANONYMOUS
from gateway.core.message import message_of
from gateway.store import StoreUnavailable


class Scripted:
    """Raises, waits for or returns each outcome in turn. The last one repeats."""

    type = "scripted"

    def __init__(self, outcomes, traits):
        self.outcomes, self.requests = list(outcomes), []
        vars(self).update(traits)

    async def execute(self, request):
        self.requests.append(request)
        outcome = self.outcomes.pop(0) if len(self.outcomes) > 1 else self.outcomes[0]
        if isinstance(outcome, Failure):
            raise outcome
        return await outcome(request) if callable(outcome) else outcome


async def hang(request):
    await asyncio.Event().wait()


def busy(**fields):
    return Failure(Reason.AGENT_UNAVAILABLE, "busy", again=Again.ANYWHERE, **fields)


def call(caller=ANONYMOUS, seconds=None, acknowledge=None, skill="work", **fields):
    origin = local_origin(caller)._replace(deadline=seconds and time.monotonic() + seconds, acknowledge=acknowledge)
    return Call(origin, message_of("hello"), skill, **fields)


class Faults:
    """A store's method suffers one queued fault for each call: "down", "answer lost", or an event to wait for."""

    def __init__(self, store):
        self._store, self.begun, self.done = store, Counter(), Counter()

    def queue(self, name, *faults):
        method, faults = getattr(self._store, name), list(faults)

        async def faulty(*args, **keywords):
            self.begun[name] += 1
            fault = faults.pop(0) if faults else None
            if isinstance(fault, asyncio.Event):
                await fault.wait()
            if fault == "down":
                raise StoreUnavailable("down")
            result = await method(*args, **keywords)
            self.done[name] += 1
            if fault == "answer lost":
                raise StoreUnavailable("no answer")
            return result

        setattr(self._store, name, faulty)
