"""The options that several commands have."""

from pathlib import Path

import click

from gateway.client.address import DEFAULT_URL

WANTS_JSON = "gateway.json"


def _remember(context: click.Context, _: click.Parameter, wanted: bool) -> bool:
    context.meta[WANTS_JSON] = wanted
    return wanted


json_option = click.option(
    "--json", "as_json", is_flag=True, is_eager=True, callback=_remember, help="Print the outcome as JSON."
)
config_option = click.option(
    "--config",
    "-c",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    default="agents.toml",
    envvar="A2A_GATEWAY_CONFIG",
    help="The config file. Default: $A2A_GATEWAY_CONFIG, or agents.toml.",
)
url_option = click.option(
    "--url",
    metavar="GATEWAY",
    default=DEFAULT_URL,
    envvar="A2A_GATEWAY_URL",
    help=f"The gateway's address. Default: $A2A_GATEWAY_URL, or {DEFAULT_URL}.",
)
key_option = click.option(
    "--key",
    metavar="KEY",
    envvar="A2A_GATEWAY_KEY",
    help="Your API key or token. Default: $A2A_GATEWAY_KEY, which other users cannot see in `ps`.",
)
