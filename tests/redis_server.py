"""A redis-server of a test's own, on a free loopback port.

    from tests.redis_server import redis_server  # noqa: F401

    async def test_it(redis_server, spawn):
        gateway = await spawn(gateway={"store": redis_server.url})
        await redis_server.kill()
        await redis_server.start()      # the same port, and the data that it had

Name the fixture before those that use the server, so that it outlives them. REDIS_SERVER names another program, such
as valkey-server. Without the program the test is skipped, unless CI=true: then it fails.
"""

import asyncio
import os
import shutil
import signal
from contextlib import suppress

import pytest
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError

from tests.harness import eventually, free_port


class RedisServer:
    def __init__(self, folder, password=None):
        name = os.environ.get("REDIS_SERVER", "redis-server")
        self._program = shutil.which(name)
        if self._program is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
        self.folder, self.password, self.port, self.process = folder, password, free_port(), None
        self.url = f"redis://127.0.0.1:{self.port}"

    async def start(self, empty=False):
        if empty:
            shutil.rmtree(self.folder)
        self.folder.mkdir(exist_ok=True)
        # The log is written before each reply, so it outlives a killed process without waiting for a disk.
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "appendonly": "yes", "appendfsync": "no"}
        settings |= {"dir": self.folder, "logfile": "log", "requirepass": self.password or ""}
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        self.process = await asyncio.create_subprocess_exec(self._program, *arguments)
        await eventually(self._ready, 30)
        return self

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def freeze(self):
        """Connections stay open, and nothing is answered until `thaw`."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def client(self):
        return Redis(host="127.0.0.1", port=self.port, password=self.password, protocol=2, retry=Retry(NoBackoff(), 0))

    async def call(self, *command):
        async with self.client() as client:
            return await client.execute_command(*command)

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.kill()

    async def _ready(self):
        assert self.process.returncode is None, (self.folder / "log").read_text()
        with suppress(ConnectionError):
            return await self.call("PING")


@pytest.fixture
async def redis_server(tmp_path):
    async with RedisServer(tmp_path / "redis") as server:
        yield server
