"""Long streams, many streams and large files."""

import asyncio
import base64
import random
import resource
import statistics
from collections.abc import AsyncIterator

import aiohttp

from tests.bench import load, wire
from tests.bench.lab import MIB, Failure, Process
from tests.bench.load import Call, drive, send
from tests.bench.report import LINEAR, Figure, ratio
from tests.bench.rig import Rig, Trial, cpu_per_unit


async def chunks(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per chunk of one long stream"""
    many, few = rig.effort.chunks, rig.effort.chunks // 10
    gateway, pipe, relay = await rig.gateway("chunks"), await rig.pipe("chunks"), await rig.relay("chunks")

    def text(count: int) -> str:
        return "".join(f"{n} " for n in range(count))

    def relayed(server: Process, path: str, count: int) -> Trial[float]:
        async def work() -> int:
            await finish_stream(await open_stream(rig, server.url + path, str(count)), text(count))
            return count

        return cpu_per_unit(work, server)

    def assembled(count: int) -> Trial[float]:
        request = wire.request("skill.execute", {"skill": "chunks", "content": str(count)})
        call = Call("/", lambda _: request, lambda _, reply: reply["result"]["text"] == text(count))

        async def work() -> int:
            return len(await drive(gateway.port, call)) * count

        return cpu_per_unit(work, gateway)

    # A short warm-up, since the relay needs seconds for each long stream.
    for trial in (relayed(pipe, "/", few), relayed(relay, "/", few), relayed(gateway, "/skills/chunks/", few)):
        await trial()
    piped, peer, *costs = await rig.rounds(
        relayed(pipe, "/", many),
        relayed(relay, "/", many),
        *(relayed(gateway, "/skills/chunks/", count) for count in (many, few)),
        *(assembled(count) for count in (many, few)),
        warm_up=False,
    )
    yield Figure(f"aiohttp pipe, {many:,} chunks", piped, "µs")
    yield Figure(f"SDK relay, {many:,} chunks", peer, "µs")
    for name, long, short in (("relayed", *costs[:2]), ("assembled", *costs[2:])):
        yield Figure(f"gateway, {many:,} chunks {name}", long, "µs")
        yield ratio(f"{name}: events per CPU-second, to the relay's", peer, long, at_least=10)
        yield ratio(f"{name}: CPU per chunk, to that at {few:,}", long, short, at_most=LINEAR)


async def streams(rig: Rig) -> AsyncIterator[Figure]:
    """Streams held open at once (one round)"""
    # A proxy needs two files for each stream, and a few of its own.
    room = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100) // 2
    count = min(rig.effort.streams, room)

    async def hold(server: Process, path: str, other: Call) -> tuple[float, list[float]]:
        await drive(server.port, other, rig.effort.seconds)
        before, held = server.memory(), []
        for first in range(0, count, 100):
            wave = range(first, min(first + 100, count))
            held += await asyncio.gather(*(open_stream(rig, server.url + path, f"{n}:0") for n in wave))
        # Long enough to meet the keep-alive comments of every stream.
        durations = await drive(server.port, other, 3 * rig.effort.seconds)
        each = (server.memory() - before) / count / 1024
        await rig.lab.http.post(rig.url("release"))
        for n, stream in enumerate(held):
            await finish_stream(stream, f"{n}:1")
        await server.stop()
        return each, [duration * 1000 for duration in durations]

    pipe, _ = await hold(await rig.pipe("hold"), "/", send())
    gateway, others = await hold(await rig.gateway("hold", "plain"), "/skills/hold/", send("/skills/plain/"))
    limited = " (all that `ulimit -n` allows)" if count < rig.effort.streams else ""
    yield Figure(f"held, then finished{limited}", [count], "streams", at_least=rig.effort.streams)
    yield Figure("aiohttp pipe, memory for each", [pipe], "KiB")
    yield Figure("gateway, memory for each", [gateway], "KiB")
    yield ratio("memory for each, to the pipe's", [gateway], [pipe], at_most=2)
    yield Figure("another call meanwhile, median", [statistics.median(others)], "ms")
    yield Figure("another call meanwhile, slowest", [max(others)], "ms")


async def open_stream(rig: Rig, url: str, text: str) -> aiohttp.ClientResponse:
    """Returns once the first event is here."""
    request = wire.request("SendStreamingMessage", wire.message(text))
    stream = await rig.lab.http.post(url, json=request, headers=load.HEADERS)
    while not (line := await stream.content.readline()).startswith(b"data:"):
        if not line or stream.content_type != "text/event-stream":
            raise Failure(f"a stream was refused with HTTP {stream.status}: {line[:500]!r}")
    if "task" not in wire.results(line)[0]:
        raise Failure(f"a stream began with {line[:500]!r}")
    return stream


async def finish_stream(stream: aiohttp.ClientResponse, expected: str) -> None:
    events = wire.results(await stream.read()) or [{}]
    text = wire.text_of(*(event["artifactUpdate"]["artifact"] for event in events if "artifactUpdate" in event))
    if text != expected or events[-1].get("statusUpdate", {}).get("status", {}).get("state") != wire.COMPLETED:
        raise Failure(f"a stream carried {text[:50]!r} ({len(text)} characters) and ended with {events[-1]}")


async def files(rig: Rig) -> AsyncIterator[Figure]:
    """A file part that the agent sends back"""

    def echo(mebibytes: int) -> Trial[tuple[float, float]]:
        raw = base64.b64encode(random.Random(0).randbytes(mebibytes * MIB)).decode()
        call = send("/skills/plain/", {"raw": raw, "filename": "file.bin", "mediaType": "application/octet-stream"})

        async def trial() -> tuple[float, float]:
            # A new process each time: memory kept from an earlier file would hide the growth.
            gateway = await rig.gateway("plain")
            await drive(gateway.port, send("/skills/plain/"), 0.1)
            gateway.forget_peak()
            memory, cpu = gateway.memory(), gateway.cpu()
            await drive(gateway.port, call)
            used = (gateway.cpu() - cpu) * 1000 / mebibytes, (gateway.memory("VmHWM") - memory) / MIB / mebibytes
            await gateway.stop()
            return used

        return trial

    small, large = await rig.rounds(echo(1), echo(10), warm_up=False)
    small_cpu, large_cpu = [cpu for cpu, _ in small], [cpu for cpu, _ in large]
    yield Figure("1 MiB, CPU", small_cpu, "ms/MiB")
    yield Figure("10 MiB, CPU", large_cpu, "ms/MiB")
    yield ratio("10 MiB: CPU per MiB, to that at 1 MiB", large_cpu, small_cpu, at_most=LINEAR)
    yield Figure("10 MiB: peak memory growth, to the file's size", [growth for _, growth in large], "x", at_most=5)
