"""Checks a payload against a JSON Schema, which an agent may have written, and so is not trusted."""

from functools import cached_property
from typing import Any

from gateway.core.codec import Json


class Schema:
    def __init__(self, source: Json) -> None:
        self.source = source

    def problem(self, payload: Json) -> str | None:
        """What is wrong, without any of the payload's values. A schema that cannot be used lets everything pass."""
        validator = self._validator
        try:
            if validator:
                validator.validate(payload)
        except UnicodeError:
            return "it has half of a surrogate pair"
        except ValueError as error:
            place = ".".join(map(str, getattr(error, "instance_path", ())))
            return f"{place[:100] or 'payload'}: {_first_line(error)}"
        return None

    @cached_property
    def _validator(self) -> Any:
        try:
            return compile_schema(self.source)
        except ValueError:
            return None


def compile_schema(source: Json) -> Any:
    """Raises ValueError. A `$ref` is never fetched, and a `pattern` may backtrack only so far."""
    import jsonschema_rs

    try:
        patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
        return jsonschema_rs.validator_for(source, mask="the value", retriever=_fetch_nothing, pattern_options=patterns)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"not a JSON Schema that can be used: {_first_line(error)}") from None


def _fetch_nothing(uri: str) -> Any:
    raise ValueError("a $ref must lead to a part of the same schema")


def _first_line(error: Exception) -> str:
    return str(getattr(error, "message", error)).partition("\n")[0][:300]
