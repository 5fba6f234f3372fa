"""`a2a-gateway add`."""

import os
import re
from pathlib import Path

import click

from gateway.cli.exits import CommandError, Exit
from gateway.cli.local import user_errors
from gateway.cli.options import config_option, json_option
from gateway.cli.terminal import print_json, print_lines, print_stderr, print_table
from gateway.core.codec import Json

_HEADER = "--header 'Authorization: Bearer ${BILLING_TOKEN}'"


@click.command(short_help="Read an agent's card, and add the agent to the config file.")
@click.argument("url")
@click.option("--name", metavar="NAME", help="The entry's name. Default: made from the name on the card.")
@click.option("--priority", type=int, metavar="N", help="Among agents with the same skill, the highest goes first.")
@click.option("--header", "-H", "headers", metavar="'NAME: VALUE'", multiple=True, help="A header for the agent.")
@config_option
@json_option
def add(
    url: str, name: str | None, priority: int | None, headers: tuple[str, ...], config: Path, as_json: bool
) -> None:
    """Read the card of the A2A agent at URL, show its skills, and add it to the config file.

    The file is created if need be. Whatever it holds stays as it is, and a gateway that serves it picks the agent
    up. A ${VAR} in URL or in a header is written as you typed it, so single quotes keep a secret out of the file.

    \b
    Example:
      a2a-gateway add https://billing.example.com --priority 10 \\
          --header 'Authorization: Bearer ${BILLING_TOKEN}'

    Exits with 0 when added, 2 for a mistake or a duplicate, and 3 if the card cannot be read.
    """
    from gateway.config.edit import add_agent, read_document

    entry: Json = {"url": url.strip()}
    if priority is not None:
        entry["priority"] = priority
    if headers:
        entry["headers"] = dict(map(_header, headers))
    literal = [key for key, value in entry.get("headers", {}).items() if "${" not in value]
    with user_errors():
        card = _read_card(config, read_document(config), name, entry)
        name = name or re.sub(r"\W+", "-", card["name"].lower())[:64].strip("-") or "agent"
        add_agent(config, name, entry, private=bool(literal))
    if as_json:
        print_json({"name": name, "config": str(config), "protocol": card["protocol"], "skills": card["skills"]})
    else:
        print_lines(f"Added {name} (A2A {card['protocol']}) to {config}.", "")
        if card["skills"]:
            print_table(
                ("Skill", "Description"),
                [(skill["id"], skill["description"]) for skill in card["skills"]],
                whole=("Skill",),
            )
        else:
            print_lines("Its card has no skills. List some under `skills` in its entry, or make it the `default`.")
    if literal:
        print_stderr(f"The value of {', '.join(literal)} is now in the file. For a secret, write {_HEADER} instead.")


def _header(given: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([^\s:=]+)\s*[:=]\s*(\S.*)", given, re.DOTALL)
    if not match:
        raise CommandError(Exit.USAGE, f"--header: expected a name and a value, as in {_HEADER}.")
    return match[1], match[2].strip()


def _read_card(config: Path, document: Json, name: str | None, entry: Json) -> Json:
    """With what the entry would inherit. The other entries are left out: their secrets need not be set here."""
    import asyncio

    from gateway.cli.probe import probe_agents
    from gateway.config.edit import refuse_duplicate
    from gateway.config.load import ConfigError, parse_settings
    from gateway.executors.a2a.executor import A2AExecutor

    label = "new" if name is None else name
    alone = {"defaults": document.get("defaults", {}), "agents": {label: entry}}
    try:
        settings = parse_settings(alone, str(config), config.absolute().parent, os.environ)
    except ConfigError as error:
        own = {f"{config}: agents.{label}.": "", f"{config}: agents.{label}: ": "--name: "}
        pattern = "|".join(map(re.escape, own))
        raise ConfigError([re.sub(f"^({pattern})", lambda match: own[match[0]], p) for p in error.problems]) from None
    refuse_duplicate(config, document, name, entry)
    ((agent, (replica,)),) = asyncio.run(probe_agents(settings))
    executor = agent.endpoints[0].executor
    if not (isinstance(executor, A2AExecutor) and executor.card):
        problem = replica["problem"].removeprefix(f"Agent {label!r} ")
        raise CommandError(Exit.NOTHING_RAN, f"Nothing was added. The agent at {replica['address']} {problem}")
    return {"name": executor.card.name, "protocol": executor.card.protocol, "skills": list(agent.skills.values())}
