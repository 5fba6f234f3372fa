"""What a caller asks for, and what it hears."""

import zlib
from dataclasses import dataclass, field

# The ways to get no reply: nobody listened, the connection broke, or the caller tired of waiting.
REFUSED, LOST, HUNG = "connection refused", "connection lost", "no reply in time"
ACCEPTED = "accepted"
"""The gateway took work that it will do in the background."""


@dataclass(slots=True)
class Answer:
    """`outcome` is a result's state, an error's reason, or one of the four above."""

    outcome: str
    text: str = ""
    ran: str | None = None
    run: str | None = None
    task: str | None = None
    typed: bool = True
    """The gateway said so in the door's protocol."""
    start: float = 0
    end: float = 0


@dataclass(slots=True)
class Call:
    token: str
    caller: str
    skill: str
    door: str
    seconds: float
    fate: str = "keep"
    padding: int = 0
    """About how many characters go to the agent and back besides the token."""
    key: str | None = None
    duplicated: bool = False
    answers: list[Answer] = field(default_factory=list)

    @property
    def content(self) -> str:
        return f"{self.token} {self.seconds:.3f} {self.fate}{self.filler}"

    @property
    def expected(self) -> str:
        return abridged(f"did {self.token}{self.filler}")

    @property
    def filler(self) -> str:
        return " " + f"{self.token}ж" * (self.padding // (len(self.token) + 1) + 1) if self.padding else ""


def abridged(text: str) -> str:
    return text if len(text) < 400 else f"{text[:200]}... ({len(text)} characters, CRC {zlib.crc32(text.encode())})"
