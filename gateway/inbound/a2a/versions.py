"""A2A's methods are written once, in 1.0. The 0.3 spelling of each translates on the way in and out."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from pydantic import ValidationError

from gateway.a2a.translate import METHODS_03, V03, V1, params_from_03, result_to_03, version_of
from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.inbound.errors import invalid_params
from gateway.inbound.jsonrpc.params import Params
from gateway.inbound.request import Invocation, Method, Stream


class Sent(NamedTuple):
    """The params with all that the gateway does not read, in 1.0, and the version that the caller speaks."""

    params: Json
    version: str


Handler = Callable[[Invocation, Any, Sent], Awaitable[Any]]


def in_both_versions(name: str, handler: Handler, model: type[Params], streams: bool = False) -> Mapping[str, Method]:
    async def in_v1(call: Invocation, params: Json, version: str = V1) -> Any:
        asked = call.http.headers.get("A2A-Version") or (call.http.query_string and call.http.query.get("A2A-Version"))
        if asked and version_of(asked) is None:
            raise Failure(Reason.VERSION_NOT_SUPPORTED, "This gateway speaks A2A 1.0 and 0.3.")
        try:
            checked = model.model_validate(params)
        except ValidationError as error:
            raise invalid_params(error) from None
        return await handler(call, checked, Sent(params, version))

    async def in_v03(call: Invocation, params: Json) -> Any:
        try:
            params = params_from_03(name, params)
        except ValueError as error:
            raise Failure(Reason.INVALID_PARAMS, f"Invalid params. {error}.") from None
        result = await in_v1(call, params, V03)
        return translated(result) if streams else result_to_03(name, result)

    async def translated(events: Stream) -> Stream:
        async with aclosing(events):
            async for batch in events:
                yield [result_to_03(name, event) for event in batch]

    in_v1.__doc__, in_v03.__doc__ = f"A2A 1.0. {handler.__doc__}", f"A2A 0.3. {handler.__doc__}"
    return {
        name: Method(in_v1, streams=streams, a2a_v1=True),
        METHODS_03[name]: Method(in_v03, streams=streams),
    }
