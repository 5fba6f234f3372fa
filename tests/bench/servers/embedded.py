"""A program that embeds the gateway, and answers each line `SECONDS` with the calls it made: `PORT CONFIG`."""

import asyncio
import itertools
import sys
import time
from pathlib import Path

import uvloop

from gateway import Gateway


async def serve(port: int, config: Path) -> None:
    numbers = itertools.count()

    async def keep_calling(deadline: float) -> int:
        calls = 0
        while time.monotonic() < deadline:
            number = next(numbers)
            result = await gateway.execute("plain", f"{number}:0")
            if result.text != f"{number}:1":
                raise ValueError(f"wrong reply to call {number}: {result}")
            calls += 1
        return calls

    async def take_order(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if line := await reader.readline():
            deadline = time.monotonic() + float(line)
            try:
                writer.write(b"%d" % sum(await asyncio.gather(*(keep_calling(deadline) for _ in range(32)))))
            except Exception as error:
                writer.write(repr(error).encode())
        writer.close()

    async with Gateway.from_file(config) as gateway:
        await (await asyncio.start_server(take_order, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), Path(sys.argv[2])))
