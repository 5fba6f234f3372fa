"""The keys of a table under `guards`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gateway.core.importing import Function
from gateway.core.settings import Duration, OneOrMany
from gateway.guards.search import compile_pattern
from gateway.policy.scope import Scope
from gateway.transport.settings import HeaderName, HeaderValue, HttpUrl, TlsSettings

Side = Literal["request", "answer"]


def _pattern(text: str) -> str:
    if compile_pattern(text).search(""):
        raise ValueError("matches the empty text, and so everything")
    if "\b" in text:
        raise ValueError("holds a backspace character; write the pattern in single quotes, where \\b is a word's edge")
    return text


Patterns = Annotated[list[Annotated[str, AfterValidator(_pattern)]], OneOrMany]


class GuardSettings(Scope):
    on: Annotated[list[Side], Field(min_length=1), OneOrMany] = Field(default=["request", "answer"])
    """What it checks: the `request`, the `answer`, or both."""
    redact: Patterns = Field(default_factory=list)
    """Regular expressions. Each match becomes `[redacted]`."""
    block: Patterns = Field(default_factory=list)
    """Regular expressions. Any match refuses."""
    call: Function | None = None
    """A function, as `package.module:function`, that takes what is to be checked and returns its verdict."""
    url: Annotated[HttpUrl | None, Field(repr=False)] = None
    """A service that is posted the same, and answers the same."""
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    """Headers for that service, such as credentials."""
    tls: TlsSettings | None = None
    """A private authority, or a client certificate, for that service."""
    timeout: Duration = 5.0
    """The time for the patterns, the function or the service. Past it, the guard refuses."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(map(bool, (self.redact or self.block, self.call, self.url))) != 1:
            raise ValueError("a guard has patterns (`redact`, `block`), or `call`, or `url`")
        return self
