"""Has release 0.1.0 write the stores in this folder: `python -m tests.store.format1.write CHECKOUT_OF_THE_RELEASE`.

`sqlite.gz` is its file, `redis.json` has the DUMP of each of its keys, and `answers.json` what it told its callers.
"""

import asyncio
import gzip
import json
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import tomlkit
from aiohttp.test_utils import TestServer

from tests.fake_agent import FakeAgent
from tests.harness import Process, eventually
from tests.push.hooks import ALLOW, Hook, send
from tests.redis_server import RedisServer

HERE = Path(__file__).parent
KEYS = {"ann": "ann-key-0123456789", "bob": "bob-key-0123456789"}
KEYED = {"skill": "echo", "content": "Grüße", "payload": {"n": 1}, "idempotencyKey": "k"}


def config(store, agent_url):
    functions = {name: {"type": "function", "call": f"desk:{name}"} for name in ("stamp", "book")}
    trip = {"type": "workflow", "steps": [{"skill": "stamp"}, {"skill": "book"}]}
    return {
        "gateway": {"store": store, "retention": "10000d"},
        "callers": {name: {"key": key} for name, key in KEYS.items()},
        "agents": {"worker": {"url": agent_url}, "trip": trip, **functions},
        "push": ALLOW,
    }


def as_caller(gateway, name):
    return gateway.with_key(KEYS[name])


async def use(folder, store, release):
    hook, file = Hook(), folder / "agents.toml"
    hook.status = 503
    (folder / "desk.py").write_text((HERE / "desk.py").read_text())
    async with FakeAgent() as worker, TestServer(hook.app) as server, aiohttp.ClientSession() as session:
        file.write_text(tomlkit.dumps(config(store, worker.url)))
        gateway = Process(session, file, env={**os.environ, "PYTHONPATH": release, "PYTHONSAFEPATH": "1"})
        try:
            await gateway.start()
            ann, bob = as_caller(gateway, "ann"), as_caller(gateway, "bob")
            answers = {"keyed": await ann.call("skill.execute", **KEYED), "paused": await ann.execute("trip")}
            answers["bobs"] = await bob.execute()
            answers["followed"] = await bob.execute(contextId=answers["bobs"]["contextId"])
            answers["failed"] = (await ann.error("skill.execute", skill="unknown")).metadata
            answers["owed"] = await send(ann, {"url": str(server.make_url("/hook"))}, metadata={"skill": "echo"})
            await eventually(lambda: len(hook.seen) >= 3)
            runs = (await ann.call("run.list"))["runs"]
            answers["runs"] = [await ann.call("run.get", runId=run["runId"]) for run in runs]
            answers["tasks"] = [task["id"] for task in (await ann.call("ListTasks"))["tasks"]]
            return answers
        finally:
            await gateway.stop(signal.SIGTERM)


async def main(release):
    with TemporaryDirectory() as name:
        folder = Path(name)
        answers = {"sqlite": await use(folder, "gateway.db", release)}
        (HERE / "sqlite.gz").write_bytes(gzip.compress((folder / "gateway.db").read_bytes(), mtime=0))
        async with RedisServer(folder / "redis") as redis, redis.client() as client:
            answers["redis"] = await use(folder, redis.url, release)
            keys = {key.decode(): (await client.dump(key)).hex() for key in sorted(await client.keys())}
    (HERE / "redis.json").write_text(json.dumps(keys, indent=0) + "\n")
    (HERE / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
