"""An agent's input schema. The validator is imported only when there is one to check against."""

from functools import cached_property
from typing import TYPE_CHECKING

from gateway.core.codec import Json

if TYPE_CHECKING:
    from gateway.core.validator import Validator


class Schema:
    def __init__(self, source: Json) -> None:
        self.source = source

    def problem(self, payload: Json) -> str | None:
        """What is wrong, without any of the payload's values. A schema that cannot be used lets everything pass."""
        return self._validator.problem(payload) if self._validator else None

    @cached_property
    def _validator(self) -> "Validator | None":
        try:
            return compile_schema(self.source)
        except ValueError:
            return None


def compile_schema(source: Json) -> "Validator":
    """Raises ValueError."""
    from gateway.core.validator import Validator

    return Validator(source)
