"""Reads `agents.toml`, and reports all of its mistakes at once."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.references import broken_references
from gateway.config.settings import AgentEntry, Settings, suggestion
from gateway.core.codec import Json
from gateway.executors import AgentSettings, settings_for

Key = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$\{)|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}|\$\{")
_WORDING = {
    "missing": "is required",
    "dict_type": "expected a table",
    "model_type": "expected a table",
    "list_type": "expected a list",
    "string_type": "expected text in quotes",
}


class ConfigError(Exception):
    """One line for each mistake. No line holds a value from the file, since any of them may be a secret."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def load_settings(path: Path, environment: Mapping[str, str] = os.environ) -> Settings:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError([f"{path}: not valid TOML: {error}"]) from None
    return parse_settings(document, str(path), path.absolute().parent, environment)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ConfigError([f"{path}: no such file. `a2a-gateway add URL` creates one."]) from None
    except OSError as error:
        raise ConfigError([f"{path}: {error.strerror}"]) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError([f"{path}: line {line} is not UTF-8. Save the file as UTF-8."]) from None


def parse_settings(document: Json, source: str, directory: Path, environment: Mapping[str, str]) -> Settings:
    problems: dict[Key, str] = {}
    document = _expand(document, (), environment, problems)
    context = {"directory": directory}
    try:
        settings = Settings.model_validate(document, context=context)
        agents = settings.agents
    except ValidationError as error:
        for detail in error.errors():
            problems.setdefault(tuple(step for step in detail["loc"] if step != "[key]"), _explain(detail, document))
        agents = dict(_valid_agents(document, context))
    lines = [f"{source}: {_dotted(key)}: {problem}" for key, problem in problems.items() if not _echo(key, problems)]
    lines += [f"{source}: {key}: {problem}" for key, problem in broken_references(document, agents)]
    if lines:
        raise ConfigError(lines)
    return settings


def _expand(value: Any, key: Key, environment: Mapping[str, str], problems: dict[Key, str]) -> Any:
    def replace(match: re.Match[str]) -> str:
        escaped, name, fallback = match.groups()
        if escaped:
            return str(escaped)
        if name is None:
            problems[key] = "expected ${NAME} or ${NAME:-default}; write $${ for a literal ${"
        elif fallback is not None:
            return environment.get(name) or str(fallback)
        elif name not in environment:
            problems[key] = f"the environment variable {name} is not set"
        return environment.get(name or "", "")

    if isinstance(value, dict):
        return {name: _expand(item, (*key, name), environment, problems) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*key, index), environment, problems) for index, item in enumerate(value)]
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _valid_agents(document: Json, context: Json) -> Iterator[tuple[str, AgentSettings]]:
    adapter: TypeAdapter[AgentSettings] = TypeAdapter(AgentEntry)
    entries = document.get("agents")
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        with suppress(ValidationError):
            yield name, adapter.validate_python(entry, context=context)


def _explain(detail: ErrorDetails, document: Json) -> str:
    if detail["type"] == "extra_forbidden":
        *table, key = detail["loc"]
        return f"unknown key{suggestion(str(key), _model_at(table, document).model_fields)}"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return _WORDING.get(detail["type"], message)


def _model_at(table: list[str | int], document: Json) -> type[BaseModel]:
    model: type[BaseModel] = Settings
    if len(table) > 1 and table[0] == "agents":
        model, table = settings_for(document["agents"][table[1]].get("type", "a2a")) or model, table[2:]
    for step in table:
        if field := model.model_fields.get(str(step)):
            model = next(_models_in(field.annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _echo(key: Key, problems: dict[Key, str]) -> bool:
    """One string in place of a list is reported under the key itself, and then again as the list's first item."""
    return key[-1:] == (0,) and key[:-1] in problems


def _dotted(key: Key) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step if step.isprintable() else ascii(step)}" for step in key
    )
    return "".join(steps).removeprefix(".").removesuffix("[0]")
