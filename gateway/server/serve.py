"""The life of a serving process: listen, reload, drain, exit."""

import asyncio
import gc
import logging
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from gateway.config.load import ConfigError
from gateway.config.settings import split_address
from gateway.runtime import Runtime
from gateway.server.app import create_app
from gateway.server.origin import is_loopback
from gateway.server.reload import stamp, watch

log = logging.getLogger("gateway")


async def serve(path: Path, listen: str | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Raises ConfigError or OSError, with a message for the user, if it cannot start."""
    loop = asyncio.get_running_loop()
    loaded = stamp(path)
    runtime = Runtime.from_file(path)
    settings = runtime.settings
    host, port = split_address(listen or settings.gateway.listen)
    if not (is_loopback(host) or settings.secured or settings.gateway.anonymous):
        advice = 'Add a caller, such as [callers.me] key = "${MY_KEY}", or set anonymous = true under [gateway].'
        raise ConfigError([f"Refusing to listen on {host} with no callers: anyone could use your agents. {advice}"])
    _raise_file_limit()

    stop, reload = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with runtime:
        runner = web.AppRunner(create_app(runtime), handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            tls = settings.gateway.tls.context() if settings.gateway.tls else None
            try:
                await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                raise OSError(f"Cannot listen on {host}:{port}: {cause}. Choose another with --listen.") from None
            url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/"
            log.info("listening", extra={"url": url, "agents": len(settings.agents)})
            # What exists by now stays for good, and most of what a call allocates is freed without the collector.
            gc.freeze()
            gc.set_threshold(20_000, 20, 20)
            runtime.background.spawn(watch(runtime, path, reload, loaded))
            await stop.wait()
            await _drain(runtime, stop)
        finally:
            await runner.cleanup()


async def _drain(runtime: Runtime, stop: asyncio.Event) -> None:
    """The port stays open, so that tasks can still be fetched and cancelled. A second signal cuts this short."""
    log.info("draining", extra={"calls": len(runtime.ledger.live)})
    stop.clear()
    waits = [asyncio.create_task(runtime.drain()), asyncio.create_task(stop.wait())]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()
    await runtime.dispatcher.close(0)


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
