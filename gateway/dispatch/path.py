"""The list of gateways and skills that a call has passed, by which loops are caught."""

from functools import lru_cache
from itertools import groupby
from urllib.parse import quote, unquote

from gateway.a2a.hints import MAX_HOPS
from gateway.core.failure import Failure, Reason
from gateway.core.request import SkillRequest


def extend_path(request: SkillRequest, gateway: str) -> None:
    """Add this gateway's entry, `name@id/skill`, unless the call has been here before or has come too far."""
    entry = _entry(gateway, request.skill or f"({request.agent or ' '.join(request.targets)[:100]})")
    looped = entry in request.path
    request.path = path = (*request.path, entry)
    if looped:
        problem = "came back to this gateway for the same skill"
    elif len(path) > MAX_HOPS and sum(1 for _ in groupby(hop.partition("/")[0] for hop in path)) > MAX_HOPS:
        problem = f"has passed {MAX_HOPS} gateways"
    else:
        return
    shown = " -> ".join(ascii(unquote(hop))[1:-1] for hop in path[-2 * MAX_HOPS :])
    message = f"The call {problem}: {shown}. Change the routes so that it ends at an agent."
    raise Failure(Reason.LOOP_DETECTED, message, metadata={"path": ",".join(path)})


@lru_cache(maxsize=16384)
def _entry(gateway: str, skill: str) -> str:
    return f"{quote(gateway, safe='@')}/{quote(skill, safe='()')}"
