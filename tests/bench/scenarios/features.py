"""What each feature costs, beside a plain `skill.execute` in the same rounds."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

from tests.bench import load
from tests.bench.lab import Failure, Process, until
from tests.bench.load import batch, execute
from tests.bench.report import LINEAR, Figure, ratio
from tests.bench.rig import Rig, Trial, cpu_per_unit

PLAIN = execute("plain")


async def beside_plain(
    rig: Rig, gateway: Process, trials: dict[str, Trial[float]], at_most: float | None = None
) -> list[Figure]:
    return await rig.beside_first({"plain call": rig.cost(PLAIN, gateway), **trials}, at_most=at_most)


def divided(trial: Trial[float], parts: int) -> Trial[float]:
    async def each() -> float:
        return await trial() / parts

    return each


async def chain(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call through two gateways"""
    inner = await rig.gateway("plain")
    await load.drive(inner.port, PLAIN)
    hop = {"url": inner.url, "headers": {"Authorization": f"Bearer {load.KEY}"}}
    edge = await rig.lab.gateway(rig.config({"inner": hop}))
    for figure in await beside_plain(rig, inner, {"both gateways together": rig.cost(PLAIN, edge, inner)}, 2.4):
        yield figure


async def batches(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per member of a JSON-RPC batch"""
    gateway = await rig.gateway("plain")
    trials = {
        f"batch of {size}": divided(rig.cost(batch(PLAIN, size), gateway, connections=connections), size)
        for size, connections in ((10, 3), (100, 1))
    }
    for figure in await beside_plain(rig, gateway, trials):
        yield figure


async def workflows(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per workflow step, with one call at a time"""
    flows = {
        f"flow{size}": {"type": "workflow", "steps": [{"id": f"s{n}", "skill": "plain"} for n in range(size)]}
        for size in (10, 1000)
    }
    gateway = await rig.lab.gateway(rig.config(rig.agents(["plain"]) | flows))
    plain, short, long = await rig.rounds(
        rig.cost(PLAIN, gateway, connections=1),
        *(divided(rig.cost(execute(f"flow{n}", steps=n), gateway, connections=1), n) for n in (10, 1000)),
    )
    yield Figure("plain call", plain, "µs")
    yield Figure("a step of 10", short, "µs")
    yield Figure("a step of 1,000", long, "µs")
    yield ratio("a step of 10: to a plain call", short, plain, at_most=1)
    yield ratio("a step of 1,000: to a step of 10", long, short, at_most=LINEAR)


async def redis(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call with the Redis store"""
    server = await rig.lab.redis()
    gateway = await rig.lab.gateway(rig.config(rig.agents(["plain"]), store=f"redis://127.0.0.1:{server.port}"))
    trials = {"gateway on Redis": rig.cost(PLAIN, gateway), "gateway and Redis": rig.cost(PLAIN, gateway, server)}
    for figure in await beside_plain(rig, await rig.gateway("plain"), trials):
        yield figure


async def traces(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call with every trace exported over OTLP"""
    traced = await rig.lab.gateway(rig.config(rig.agents(["plain"])), OTEL_EXPORTER_OTLP_ENDPOINT=rig.url("otlp"))
    figures = await beside_plain(rig, await rig.gateway("plain"), {"traces exported": rig.cost(PLAIN, traced)}, 1.4)

    async def exported() -> bool:
        return await (await rig.lab.http.get(rig.url("exports"))).json() > 0

    await until(exported, "spans to reach the OTLP sink", seconds=10)
    if "Queue full" in traced.log.read_text():
        raise Failure("spans were dropped, which would understate their cost")
    for figure in figures:
        yield figure


async def library(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call through the Python API, 32 at a time"""
    program = await rig.lab.module("tests.bench.servers.embedded", rig.config(rig.agents(["plain"])))

    async def work() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", program.port)
        with closing(writer):
            writer.write(b"%f\n" % rig.effort.seconds)
            reply = await reader.read()
        if not reply.isdigit():
            raise Failure(f"the embedding program said {reply[:500]!r}")
        return int(reply)

    for figure in await beside_plain(rig, await rig.gateway("plain"), {"Gateway.execute": cpu_per_unit(work, program)}):
        yield figure


async def cli(rig: Rig) -> AsyncIterator[Figure]:
    """Time from start to exit of a command"""
    gateway = await rig.lab.gateway(rig.lab.config("keyless", {"agents": rig.agents(["plain"])}))
    command = str(Path(sys.executable).with_name("a2a-gateway"))

    def timed(expected: str, *argv: str) -> Trial[float]:
        async def trial() -> float:
            started = time.perf_counter()
            child = await asyncio.create_subprocess_exec(*argv, stdout=PIPE, stderr=PIPE, env=rig.lab.env)
            output, errors = await child.communicate()
            if child.returncode or expected not in output.decode():
                raise Failure(f"{argv[1]} exited with code {child.returncode}: {(output + errors)[-500:]!r}")
            return (time.perf_counter() - started) * 1000

        return trial

    trials = {
        "an empty Python program": timed("", sys.executable, "-c", ""),
        "a2a-gateway --help": timed("serve", command, "--help"),
        "a2a-gateway call": timed("cli:1", command, "call", "plain", "cli:0", "--url", gateway.url),
    }
    for name, samples in zip(trials, await rig.rounds(*trials.values()), strict=True):
        yield Figure(name, samples, "ms")
