"""Reads `agents.toml`, and reports all of its mistakes at once."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.references import broken_references
from gateway.config.settings import AgentEntry, GatewaySettings, Settings, suggestion
from gateway.config.variables import Expansion, Key
from gateway.core.codec import Json
from gateway.executors import AgentSettings, settings_for, type_names

_WORDING = {
    "missing": "is required",
    "dict_type": "expected a table",
    "model_type": "expected a table",
    "list_type": "expected a list",
    "string_type": "expected text in quotes",
    "path_type": "expected a path in quotes",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "expected a whole number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "expected true or false"),
}


class ConfigError(Exception):
    """One line for each mistake. A line quotes nothing but keys and names, since any other value may be a secret."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def load_settings(path: Path, environment: Mapping[str, str] = os.environ) -> Settings:
    return parse_settings(read_toml(path), str(path), path.absolute().parent, environment)


def read_toml(path: Path) -> Json:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        last_line = text.rstrip("\n").count("\n") + 1
        problem = str(error).replace("at end of document", f"at line {last_line}, where the file ends")
        raise ConfigError([f"{path}: not valid TOML: {problem}"]) from None
    except RecursionError:
        raise ConfigError([f"{path}: not valid TOML: nested too deeply"]) from None
    except FileNotFoundError:
        raise ConfigError([f"{path}: no such file. `a2a-gateway add URL` creates one."]) from None
    except OSError as error:
        raise ConfigError([f"{path}: {error.strerror}"]) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError([f"{path}: line {line} is not UTF-8. Save the file as UTF-8."]) from None


def parse_settings(document: Json, source: str, directory: Path, environment: Mapping[str, str]) -> Settings:
    expansion = Expansion(environment)
    document = expansion.expand(document)
    problems = expansion.problems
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
        raise ConfigError([expansion.conceal(line) for line in lines])
    return settings


def _valid_agents(document: Json, context: Json) -> Iterator[tuple[str, AgentSettings]]:
    adapter: TypeAdapter[AgentSettings] = TypeAdapter(AgentEntry)
    entries = document.get("agents")
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        with suppress(ValidationError):
            yield name, adapter.validate_python(entry, context=context)


def _explain(detail: ErrorDetails, document: Json) -> str:
    if detail["type"] == "extra_forbidden":
        *table, key = detail["loc"]
        return f"unknown key{_advice(str(key), table, document)}"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if detail["type"] == "too_short" and detail.get("ctx", {}).get("min_length") == 1:
        return "cannot be empty"
    return _WORDING.get(detail["type"], message)


def _advice(key: str, table: list[str | int], document: Json) -> str:
    """A key that is spelt right may stand under the wrong heading, or belong to another type of agent."""
    if len(table) == 2 and table[0] == "agents":
        types = [name for name in type_names() if key in (settings_for(name) or AgentSettings).model_fields]
        if types:
            return f"; it is for agents whose `type` is {' or '.join(map(repr, types))}"
    if near := suggestion(key, _model_at(table, document).model_fields):
        return near
    homes = {"[gateway]": GatewaySettings, "[agents.NAME]": settings_for("a2a") or AgentSettings}
    return next((f"; it belongs under {home}" for home, model in homes.items() if key in model.model_fields), "")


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
