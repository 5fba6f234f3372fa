"""HTTP/1.1 POSTs on kept connections, at a fraction of aiohttp's cost, so that the CPU goes to the gateway."""

import asyncio
import re
from collections import deque
from typing import NamedTuple

CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")


class Reply(NamedTuple):
    status: int
    head: bytes
    """In lower case."""
    body: bytes


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    waiter: asyncio.Future[Reply] | None = None

    def connection_made(self, transport) -> None:
        self.transport, self.buffer, self.head = transport, bytearray(), b""

    def connection_lost(self, error: Exception | None) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_exception(ConnectionResetError())

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if not self.head:
            if (end := self.buffer.find(b"\r\n\r\n")) < 0:
                return
            self.head = bytes(self.buffer[:end]).lower()
            del self.buffer[: end + 4]
        if (body := self.whole_body()) is not None and self.waiter and not self.waiter.done():
            self.waiter.set_result(Reply(int(self.head[9:12]), self.head, body))
            if b"\r\nconnection: close" in self.head:
                self.transport.close()
            self.buffer, self.head = bytearray(), b""

    def whole_body(self) -> bytes | None:
        if b"\r\ntransfer-encoding: chunked" in self.head:
            # Neither JSON nor the gateway's events hold a carriage return, so each one belongs to the framing.
            ended = self.buffer.endswith(b"\r\n0\r\n\r\n") or self.buffer == b"0\r\n\r\n"
            return b"".join(self.buffer.split(b"\r\n")[1::2]) if ended else None
        length = CONTENT_LENGTH.search(self.head)
        return bytes(self.buffer) if not length or len(self.buffer) >= int(length[1]) else None


class Pool:
    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: deque[Connection] = deque()

    async def post(self, path: str, headers: dict[str, str], body: bytes) -> Reply:
        """Raises ConnectionRefusedError if nothing was sent, and another ConnectionError if something may have been."""
        connection, loop = await self.take(), asyncio.get_running_loop()
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\n{fields}Content-Length: {len(body)}\r\n\r\n"
        connection.waiter = loop.create_future()
        try:
            connection.transport.write(head.encode() + body)
            reply = await connection.waiter
        except BaseException:
            connection.transport.abort()
            raise
        self.idle.append(connection)
        return reply

    async def take(self) -> Connection:
        while self.idle:
            if not (connection := self.idle.popleft()).transport.is_closing():
                return connection
        _, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", self.port)
        if connection.transport.is_closing():
            raise ConnectionResetError
        return connection

    def close(self) -> None:
        while self.idle:
            self.idle.pop().transport.close()
