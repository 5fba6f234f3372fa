"""The keys of every agent that is reached over HTTP."""

import re
import ssl
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator
from yarl import URL

from gateway.core.settings import LocalPath, Model, Names, OneOrMany

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_FRAMING = frozenset({"content-length", "transfer-encoding", "connection", "content-encoding", "upgrade", "expect"})


def _http_url(text: str) -> str:
    try:
        url = URL(text.strip())
        valid = url.scheme in ("http", "https") and url.host and url.port and " " not in url.host
    except ValueError:
        valid = False
    if not valid:
        raise ValueError('expected an address that starts with http:// or https://, such as "http://127.0.0.1:9001"')
    return str(url.with_fragment(None))


def _header_name(name: str) -> str:
    if not _TOKEN.fullmatch(name):
        raise ValueError("not a valid header name")
    if name.lower() in _FRAMING:
        raise ValueError("the gateway sets this header itself")
    return name


def _header_value(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not text.isprintable():
        raise ValueError("a header value cannot hold a line break or another control character")
    return SecretStr(text)


HttpUrl = Annotated[str, AfterValidator(_http_url)]
HeaderName = Annotated[str, AfterValidator(_header_name)]


class OAuthSettings(Model):
    token_url: HttpUrl
    """Where tokens are issued, by the client credentials grant."""
    client_id: str
    """The gateway's name there."""
    client_secret: SecretStr
    """Its secret."""
    scopes: Names = Field(default_factory=list)
    """The scopes to ask for."""
    audience: str | None = None
    """The `audience` to ask for, with issuers that need one."""


class TlsSettings(Model):
    ca: LocalPath | None = None
    """A PEM file of the authorities to trust in place of the system's."""
    cert: LocalPath | None = None
    """A PEM file with the gateway's client certificate, and its key unless `key` is given."""
    key: LocalPath | None = None
    """A PEM file with that certificate's key."""

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")
        return context

    @model_validator(mode="after")
    def _loads(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("`key` needs `cert`")
        try:
            self.context()
        except OSError as error:
            raise ValueError(f"cannot load these files: {error.strerror}") from None
        return self


class CredentialSettings(Model):
    headers: dict[HeaderName, Annotated[SecretStr, AfterValidator(_header_value)]] = Field(default_factory=dict)
    """Headers to send with every request, such as credentials."""
    forward_headers: Annotated[list[HeaderName], OneOrMany] = Field(default_factory=list)
    """The caller's headers to pass on. No others are."""
    oauth: OAuthSettings | None = None
    """Fetches a bearer token for this agent."""
    tls: TlsSettings | None = None
    """A private authority, or a client certificate."""


class RemoteSettings(CredentialSettings):
    url: Annotated[list[HttpUrl], Field(min_length=1, repr=False), OneOrMany]
    """The agent's address. A list names replicas of one agent."""

    @field_validator("url")
    @classmethod
    def _distinct(cls, urls: list[str]) -> list[str]:
        if len({url.rstrip("/") for url in urls}) < len(urls):
            raise ValueError("the same address is listed twice")
        return urls
