"""The invariants, judged from the agents' ledger, the callers' records and the list of faults. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from tests.chaos.fleet import ONCE, Entry
from tests.chaos.traffic import LOST, REFUSED, Answer, Call

KILL_AGENT, KILL_GATEWAY, DRAIN, REDIS_DOWN = "kill an agent", "kill a gateway", "drain the gateway", "kill Redis"

# How long after a process dies a call may still be written to one of its connections.
NOTICE = 0.25


@dataclass(frozen=True)
class Fault:
    """`start` to `dead` is the dying of the process; at `end` its successor is ready."""

    kind: str
    victim: str
    start: float
    dead: float
    end: float

    def caught(self, start: float, end: float) -> bool:
        return start <= self.dead + NOTICE and end >= self.start

    def during(self, answer: Answer, aftermath: float = NOTICE) -> bool:
        return answer.start <= self.end + aftermath and answer.end >= self.start


@dataclass(frozen=True)
class Check:
    name: str
    breaches: list[str]


@dataclass(frozen=True)
class Evidence:
    calls: list[Call]
    ran: dict[str, list[Entry]]
    faults: list[Fault]

    def answers(self) -> Iterator[tuple[Call, Answer]]:
        return ((call, answer) for call in self.calls for answer in call.answers)

    def of(self, *kinds: str) -> Iterator[Fault]:
        return (fault for fault in self.faults if fault.kind in kinds)

    def tell(self, call: Call, answer: Answer) -> str:
        how = f"{call.method} {call.skill}{', keyed' * call.keyed}{', cut' * call.cut}"
        agents = [entry.agent for entry in self.ran.get(call.token, [])]
        faults = [fault.kind for fault in self.faults if fault.during(answer)]
        return f"{call.token} ({how}) ran on {agents} and got {answer.outcome} {answer.text!r}; faults: {faults}"


def invariants(evidence: Evidence) -> list[Check]:
    def breaches(broken) -> list[str]:
        return [evidence.tell(call, answer) for call, answer in evidence.answers() if broken(evidence, call, answer)]

    doubled = [call for call in evidence.calls if call.skill == ONCE and len(evidence.ran.get(call.token, [])) > 1]
    return [
        Check("no non-idempotent work ran twice", [evidence.tell(call, call.answers[-1]) for call in doubled]),
        Check("every call ended in a result or a typed error", breaches(untyped)),
        Check("no call failed while a healthy candidate existed", breaches(needless)),
        Check("every result, and every claim that nothing ran, was true", breaches(untrue)),
    ]


def untyped(evidence: Evidence, call: Call, answer: Answer) -> bool:
    if answer.typed:
        return False
    if answer.outcome == REFUSED:
        return answer is call.answers[-1] or not any(fault.during(answer) for fault in evidence.of(KILL_GATEWAY, DRAIN))
    if answer.outcome != LOST:
        return True
    if any(fault.caught(answer.start, answer.end) for fault in evidence.of(KILL_GATEWAY)):
        return False
    # HTTP lets a server close a connection just as a request is put on it. A drain may do that, but not once the
    # work has begun. When the call has a twin, the work may be the twin's.
    began = any(answer.start <= entry.time <= answer.end for entry in evidence.ran.get(call.token, []))
    return (began and not call.duplicated) or not any(fault.during(answer) for fault in evidence.of(DRAIN))


def needless(evidence: Evidence, call: Call, answer: Answer) -> bool:
    """A failure is excused only when the call was inside a killed process, or was rightly turned away."""
    if not answer.typed or answer.outcome in ("completed", "working", "submitted"):
        return False
    if answer.outcome == "OVERLOADED" and any(fault.during(answer) for fault in evidence.of(DRAIN)):
        return False
    # Keys and webhooks need the store, so they fail closed, and for as long as it takes to notice that it is back.
    needs_store = call.keyed or call.method == "SendMessage"
    if needs_store and any(fault.during(answer, aftermath=5) for fault in evidence.of(REDIS_DOWN)):
        return False
    if answer.outcome != "OUTCOME_UNKNOWN":
        return True
    first = min(earlier.start for earlier in call.answers)
    if call.keyed and any(fault.caught(first, answer.end) for fault in evidence.of(KILL_GATEWAY)):
        return False
    # Repeatable work has to fail over, unless the agent had acknowledged it with a task, as it does for a stream.
    if call.skill != ONCE and call.method != "skill.stream":
        return True
    agents = {entry.agent for entry in evidence.ran.get(call.token, [])}
    return not any(
        fault.victim.startswith(call.skill) and agents <= {fault.victim} and fault.caught(first, answer.end)
        for fault in evidence.of(KILL_AGENT)
    )


def untrue(evidence: Evidence, call: Call, answer: Answer) -> bool:
    ran = evidence.ran.get(call.token, [])
    if answer.outcome == "completed":
        return answer.text != call.expected or not ran
    # With several answers, the work may belong to another of them.
    return answer.ran == "no" and len(call.answers) == 1 and bool(ran)


def struck(evidence: Evidence) -> list[str]:
    """Kinds of fault that met no call under way, and so proved nothing."""
    return [
        f"no call was under way for: {kind}"
        for kind in sorted({fault.kind for fault in evidence.faults})
        if not any(a.start < fault.start < a.end for fault in evidence.of(kind) for _, a in evidence.answers())
    ]
