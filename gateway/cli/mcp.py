"""`a2a-gateway mcp`."""

import click

from gateway.cli.exits import CommandError, Exit
from gateway.cli.options import key_option, url_option


@click.command(short_help="Serve a gateway's skills as MCP tools on stdio.")
@url_option
@key_option
@click.option("--all-tools", is_flag=True, help="List every skill, however many, in place of a search tool.")
def mcp(url: str, key: str | None, all_tools: bool) -> None:
    """Bridge an MCP client that only starts programs to a running gateway's /mcp, until stdin ends.

    A client that can call an address needs no bridge.
    """
    import asyncio

    from gateway.client.address import Address
    from gateway.client.mcp_bridge import bridge

    try:
        address = Address(url, key, None)
    except ValueError as error:
        raise CommandError(Exit.USAGE, f"--{error}") from None
    asyncio.run(bridge(address, all_tools))
