import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from gateway.config.load import parse_settings
from gateway.config.settings import DefaultSettings, Settings, split_address
from gateway.core.duration import seconds
from gateway.executors import settings_for

MANUAL = Path(__file__).parents[2] / "docs/configuration.md"


def parse(**document):
    return parse_settings(document, "f", Path(), {})


def test_an_agent_inherits_what_it_does_not_set():
    defaults = {"timeout": "1m", "priority": 2, "retry": {"attempts": 5, "max": 1}, "headers": {"A": "1", "B": "2"}}
    entry = {"url": "http://a", "priority": 0, "retry": 2, "headers": {"b": "3"}}
    settings = parse(defaults=defaults, agents={"a": entry})
    agent = settings.effective(settings.agents["a"])
    assert (agent.timeout, agent.priority, agent.retry.attempts, agent.retry.max) == (60, 0, 2, 1)
    assert {name: value.get_secret_value() for name, value in agent.headers.items()} == {"A": "1", "b": "3"}


@pytest.mark.parametrize(
    ("text", "address"),
    [("80", ("127.0.0.1", 80)), (":80", ("127.0.0.1", 80)), ("[::1]:0", ("::1", 0)), ("http://h:1/", ("h", 1))],
)
def test_an_address_without_a_host_is_loopback(text, address):
    assert split_address(text) == address


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


def fields_of(model, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name), field
        for inner in models_in(field.annotation):
            yield from fields_of(inner, f"{prefix}{name}.")


def section(table):
    return re.search(rf"^## `\[{table}[.\]].*?(?=^## |\Z)", MANUAL.read_text(), re.MULTILINE | re.DOTALL)[0]


@pytest.mark.parametrize("table", [table for table in Settings.model_fields if table != "defaults"])
def test_the_manual_has_exactly_the_keys_and_defaults_of_the_models(table):
    model = settings_for("a2a") if table == "agents" else next(models_in(Settings.model_fields[table].annotation))
    fields = dict(fields_of(model))
    rows = dict(re.findall(r"^\| `([\w.]+)` \| ?(.*?) \|", section(table), re.MULTILINE))
    assert rows.keys() == fields.keys()
    for name, field in fields.items():
        assert field.description, name
        assert (rows[name] == "required") == field.is_required(), name
        if isinstance(field.default, bool | int | float | str) and field.default != "":
            written = tomllib.loads(f"value = {rows[name].strip('`')}")["value"]
            assert (seconds(written) if isinstance(field.default, float) and written else written) == field.default, (
                name
            )


def test_the_manual_lists_the_keys_that_can_be_inherited():
    listed = re.search(r"can set (.*?)\.\s", section("defaults"), re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == DefaultSettings.model_fields.keys()


def test_the_manuals_example_loads(tmp_path):
    example = re.search(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    environment = {name: name.lower() for name in re.findall(r"\$\{(\w+)\}", example)}
    assert parse_settings(tomllib.loads(example), "manual", tmp_path, environment).agents
