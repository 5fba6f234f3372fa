"""The `a2a-gateway` command."""

from pathlib import Path

import click


@click.group()
def main() -> None:
    """A JSON-RPC 2.0 gateway for A2A agents."""


@main.command()
@click.option("--config", type=click.Path(path_type=Path), default="agents.toml")
@click.option("--listen")
def serve(config: Path, listen: str | None) -> None:
    """Serve the agents in a config file."""
    import uvloop

    from gateway.config.load import ConfigError
    from gateway.server.serve import serve
    from gateway.telemetry.logs import configure_logs

    configure_logs()
    try:
        uvloop.run(serve(config, listen))
    except (ConfigError, OSError) as error:
        raise click.ClickException(str(error)) from None
