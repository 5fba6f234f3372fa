"""One child process, from its start to the end of its whole process group."""

import asyncio
import codecs
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from gateway.core.background import Background
from gateway.core.codec import MAX_BYTES

STDERR_CHARACTERS = 4000
GRACE_SECONDS = 1.0
"""How long a group gets between SIGTERM and SIGKILL, and how long output may trail the command's exit."""
_STDOUT, _STDERR = 1, 2


class Exit(NamedTuple):
    code: int | None
    """Negative for a signal. None if the command was stopped for writing too much."""
    stdout: str
    stderr: str
    """Only the end of it."""

    def __str__(self) -> str:
        if self.code is None:
            return f"was stopped for writing more than {MAX_BYTES >> 20} MiB"
        return f"was ended by signal {-self.code}" if self.code < 0 else f"exited with code {self.code}"


class _Child(asyncio.SubprocessProtocol):
    """A protocol, since `Process.wait` does not report an exit while any descendant holds a pipe open."""

    def __init__(self) -> None:
        self.unread: dict[int, bytearray] = {}
        self.size = 0
        self.changed = asyncio.Event()
        self.gone = asyncio.Event()
        """Set when it has exited and nothing holds its output open."""
        self.finished = False
        self._open = {_STDOUT, _STDERR}
        self._exited = False

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.size += len(data)
        if self.size <= MAX_BYTES:
            self.unread.setdefault(fd, bytearray()).extend(data)
            self.changed.set()
        else:
            self._finish()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        self._check()

    def process_exited(self) -> None:
        self._exited = True
        self._check()
        if not self.finished:
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._finish)

    def _check(self) -> None:
        if self._exited and not self._open:
            self.gone.set()
            self._finish()

    def _finish(self) -> None:
        self.finished = True
        self.changed.set()


async def run_process(
    argv: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes,
    report: Callable[[str], Awaitable[None]],
    background: Background,
) -> Exit:
    """Raises OSError if it cannot start. However this ends, nothing of the process group is left running."""
    child = _Child()
    starting = asyncio.create_task(
        asyncio.get_running_loop().subprocess_exec(lambda: child, *argv, cwd=cwd, env=env, start_new_session=True)
    )
    try:
        # Cancelling the start itself would kill the command but not what it has started.
        transport, _ = await asyncio.shield(starting)
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        if not pipe.is_closing():
            pipe.write(stdin)
            pipe.close()
        stdout, stderr = await _read(child, report)
        return Exit(transport.get_returncode() if child.size <= MAX_BYTES else None, stdout, stderr)
    finally:
        await asyncio.shield(background.spawn(_end_group(starting, child)))


async def _read(child: _Child, report: Callable[[str], Awaitable[None]]) -> tuple[str, str]:
    decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in (_STDOUT, _STDERR)}
    stdout, stderr, last = [], "", False
    while not last:
        await child.changed.wait()
        child.changed.clear()
        unread, child.unread, last = child.unread, {}, child.finished
        for fd, decoder in decoders.items():
            if text := decoder.decode(unread.pop(fd, b""), last):
                if fd == _STDOUT:
                    stdout.append(text)
                else:
                    stderr = (stderr + text)[-STDERR_CHARACTERS:]
                await report(text)
    return "".join(stdout), stderr


async def _end_group(starting: "asyncio.Task[tuple[asyncio.SubprocessTransport, Any]]", child: _Child) -> None:
    try:
        transport, _ = await starting
    except Exception:
        return  # run_process reports it
    try:
        for number in (signal.SIGTERM, signal.SIGKILL):
            _signal(transport.get_pid(), number)
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    await child.gone.wait()
    except asyncio.CancelledError:
        _signal(transport.get_pid(), signal.SIGKILL)
        raise
    finally:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        if pipe.get_write_buffer_size():
            pipe.abort()
        transport.close()


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
