"""From a Python call's keywords to a request, by the rules of `skill.execute`."""

import time
from collections.abc import Mapping
from typing import Any, TypedDict

from pydantic import ValidationError

from gateway.core.codec import Json, dumps, loads
from gateway.core.failure import Failure, Reason
from gateway.core.record import Mode
from gateway.core.request import SkillRequest
from gateway.inbound.errors import invalid_params
from gateway.inbound.jsonrpc.params import SkillParams


class Fields(TypedDict, total=False):
    prompt: str | None
    payload: Json | None
    parts: list[Json] | None
    targets: list[str] | str | None
    correlation_id: str | None
    parent_id: str | None
    reply_topic: str | None
    context_id: str | None
    task_id: str | None
    timeout: float | None
    idempotency_key: str | None
    profile: str | None
    mode: Mode | None
    record: bool | None
    replay_of: str | None


def read_call(skill: str | None, content: str, fields: Mapping[str, Any]) -> SkillRequest:
    given = {**fields, "skill": skill, "content": content}
    for name in ("payload", "parts"):
        if given.get(name):
            # A copy, so that neither the program nor an executor sees what the other does to it later.
            try:
                given[name] = loads(dumps(given[name]))
            except (TypeError, ValueError, RecursionError) as error:
                raise Failure(Reason.INVALID_PARAMS, f"Invalid params. {name}: not JSON: {error}.") from None
    try:
        params = SkillParams.model_validate(given, by_alias=False, by_name=True)
    except ValidationError as error:
        raise invalid_params(error) from None
    return params.fill_call(SkillRequest(), time.monotonic())
