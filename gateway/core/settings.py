"""The value types that every settings model is made of."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?|\.\d+)\s*(ms|sec|s|min|m|h|d)\s*"


class Model(BaseModel):
    """Field docstrings become the descriptions in the JSON Schema."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True, defer_build=True
    )


def _seconds(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(f"(?:{_AMOUNT})+", text):
            return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
        if re.fullmatch(r"\d+(\.\d+)?", text):
            return text
    elif not isinstance(value, bool):
        return value
    raise ValueError('expected seconds, or a duration such as "500ms", "30s", "5m" or "1h30m"')


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("directory", "."), path.expanduser()).absolute()


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _name(value: str) -> str:
    if not (0 < len(value) <= 256 and value.isprintable()):
        raise ValueError("expected 1 to 256 printable characters")
    return value


Duration = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds, json_schema_input_type=float | str)
]
LocalPath = Annotated[Path, AfterValidator(_beside_config)]
"""A path that, if relative, starts at the folder of the config file."""
Name = Annotated[str, AfterValidator(_name)]
"""Text that is safe as an id in a header, a log or a store."""
OneOrMany = BeforeValidator(_listed, json_schema_input_type=list[str] | str)
"""Lets one string stand for a list of one."""
Names = Annotated[list[Name], OneOrMany]
