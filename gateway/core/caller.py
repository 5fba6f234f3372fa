"""Who is calling, and what they may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import sha256
from uuid import UUID


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    skills: tuple[str, ...] | None = None
    agents: tuple[str, ...] | None = None
    rate: str | None = None
    admin: bool = False

    @property
    def restricted(self) -> bool:
        return self.skills is not None or self.agents is not None

    @property
    def anonymous(self) -> bool:
        return not self.name

    def may_use_skill(self, skill: str) -> bool:
        return _matches(skill, self.skills)

    def may_use_agent(self, agent: str) -> bool:
        return _matches(agent, self.agents)

    def scoped(self, *words: str) -> str:
        """An id that no other caller can arrive at. It has the shape of a UUID, since some agents insist on one."""
        return str(UUID(bytes=sha256(ascii((self.name, *words)).encode()).digest()[:16], version=4))


ANONYMOUS = Caller("")
"""Everyone, on a gateway that has no callers configured; also the program that embeds a gateway."""


def _matches(name: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
