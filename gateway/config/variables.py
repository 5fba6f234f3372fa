"""`${NAME}` and `${NAME:-default}` in the file's values."""

import re
from collections.abc import Mapping
from typing import Any

Key = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$\{)|\$\{([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\}|\$\{")


class Expansion:
    """What a variable holds is never expanded again, and keys are not expanded at all."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.problems: dict[Key, str] = {}
        self._environment = environment
        self._names: dict[str, str] = {}

    def expand(self, value: Any, key: Key = ()) -> Any:
        if isinstance(value, dict):
            return {name: self.expand(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*key, index)) for index, item in enumerate(value)]
        return self._text(value, key) if isinstance(value, str) and "${" in value else value

    def conceal(self, message: str) -> str:
        """Where a message quotes a value that came from the environment, name its variable instead."""
        for value, names in self._names.items():
            message = message.replace(repr(value), names)
        return message

    def _text(self, text: str, key: Key) -> str:
        used: list[str] = []
        unset: list[str] = []

        def replace(match: re.Match[str]) -> str:
            escaped, name, fallback = match.groups()
            if escaped:
                return str(escaped)
            if name is None:
                self.problems[key] = "expected ${NAME} or ${NAME:-default}, not nested; write $${ for a literal ${"
            elif value := self._environment.get(name):
                used.append(f"${{{name}}}")
                return value
            elif fallback is None and name not in self._environment and name not in unset:
                unset.append(name)
            return fallback or ""

        expanded = _VARIABLE.sub(replace, text)
        if used:
            self._names[expanded] = " ".join(used)
        if unset:
            which = f"variable {unset[0]} is" if len(unset) == 1 else f"variables {' and '.join(unset)} are"
            self.problems.setdefault(key, f"the environment {which} not set")
        return expanded
