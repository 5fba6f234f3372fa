"""Agents that speak A2A 1.0 or 0.3."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from yarl import URL

from gateway.a2a.translate import version_of
from gateway.core.executor import Executor
from gateway.executors import AgentSettings, Host
from gateway.executors.a2a.executor import A2AExecutor, Overrides
from gateway.transport.remote import Remote
from gateway.transport.settings import RemoteSettings


def _version(value: Any) -> Any:
    return version_of("1.0" if value == 1 else str(value)) or value


class Settings(RemoteSettings, AgentSettings):
    endpoint: str | None = None
    """The JSON-RPC path or address, where the card is absent or wrong about it."""
    protocol: Annotated[Literal["1.0", "0.3"], BeforeValidator(_version)] | None = None
    """The version of A2A, where the card is absent or wrong about it."""
    stream: bool | None = None
    """Whether to use the agent's stream. By default the card decides."""

    def build(self, name: str, host: Host) -> Mapping[str, Executor]:
        remote = Remote(name, self, self.timeout, host)
        overrides = Overrides(self.endpoint, self.protocol, self.stream)
        return {url: A2AExecutor(URL(url), remote, overrides, host.background) for url in self.url}
