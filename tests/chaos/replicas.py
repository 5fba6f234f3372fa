"""Two gateways on one Redis behind nginx, while a replica is drained, a replica is killed, and Redis is killed."""

import asyncio
from contextlib import suppress

from aiohttp import web

from tests.bench import wire
from tests.bench.lab import Failure, Lab, Process, program, until
from tests.chaos.faults import Saboteur
from tests.chaos.fleet import KEYS, Fleet
from tests.chaos.traffic import Answer, Call, Traffic
from tests.chaos.verdict import DRAIN, KILL_GATEWAY, REDIS_DOWN, Check, Evidence, invariants, struck

FINAL = {f"TASK_STATE_{state}" for state in ("COMPLETED", "FAILED", "CANCELED", "REJECTED")}

# Round robin with nothing sticky. nginx passes a POST to the other replica only if it was never sent.
NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream gateways {{ {servers} keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://gateways;
            proxy_http_version 1.1;
            proxy_buffering off;
            proxy_read_timeout 120s;
            proxy_set_header Host $http_host;
            proxy_set_header Connection "";
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


class Tasks:
    """Starts A2A tasks with a webhook, and asks for each as a stranger and as its owner."""

    def __init__(self, traffic: Traffic, port: int) -> None:
        self.traffic, self.port = traffic, port
        self.accepted: dict[str, Call] = {}
        self.notified: set[tuple[str, str]] = set()
        self.looks: list[tuple[Call, Answer, Answer]] = []

    async def place(self, call: Call) -> None:
        if call.method != "SendMessage":
            return await self.traffic.place(call)
        # One caller's webhooks are still owed when a process dies; the other's tasks end while theirs is being stored.
        call.seconds += 0.5 * (call.caller == "first")
        webhook = {"url": f"http://127.0.0.1:{self.port}/{call.token}"}
        configuration = {"returnImmediately": True, "taskPushNotificationConfig": webhook}
        answer = await self.traffic.persist(call, wire.message(call.content) | {"configuration": configuration})
        if answer.task:
            self.accepted[answer.task] = call
            stranger = next(caller for caller in KEYS if caller != call.caller)
            looks = [await self.traffic.ask(who, "GetTask", {"id": answer.task}) for who in (stranger, call.caller)]
            self.looks.append((call, *looks))
        return None

    async def receive(self, request: web.BaseRequest) -> web.Response:
        event = await request.json()
        update = event.get("task") or event.get("statusUpdate")
        if update and update["status"]["state"] in FINAL:
            self.notified.add((update.get("taskId") or update["id"], request.path[1:]))
        return web.Response()

    def unnotified(self) -> list[Call]:
        return [call for task, call in self.accepted.items() if (task, call.token) not in self.notified]

    async def all_notified(self) -> bool:
        return not self.unnotified()

    def checks(self, evidence: Evidence) -> list[Check]:
        def hindered(look: Answer) -> bool:
            return any(fault.during(look, aftermath=5) for fault in evidence.faults)

        shown = [(call, stranger) for call, stranger, _ in self.looks if stranger.task]
        shown += [
            (call, own) for call, _, own in self.looks if own.outcome == "completed" and own.text != call.expected
        ]
        hidden = [(call, own) for call, _, own in self.looks if not own.task and not hindered(own)]
        return [
            Check("no task was shown to the wrong caller", [evidence.tell(*pair) for pair in shown]),
            Check("either replica showed a task to its owner", [evidence.tell(*pair) for pair in hidden]),
            Check(
                f"no final webhook was lost ({len(self.accepted):,} tasks)",
                [evidence.tell(call, call.answers[-1]) for call in self.unnotified()]
                + ["no task was accepted"] * (not self.accepted),
            ),
        ]


async def start_nginx(lab: Lab, gateways: list[Process]) -> Process:
    port, config = lab.port(), lab.folder / "nginx.conf"
    servers = " ".join(f"server 127.0.0.1:{gateway.port} max_fails=0;" for gateway in gateways)
    config.write_text(NGINX.format(servers=servers, port=port))
    return await lab.start("nginx", port, program("nginx"), "-p", lab.folder, "-c", config, "-e", "stderr")


async def replicas(lab: Lab, calls: int, rounds: int, seed: int) -> tuple[Evidence, list[Check]]:
    fleet, redis = await Fleet(lab).start(), await lab.redis()
    shared = {
        "gateway": {"store": f"redis://127.0.0.1:{redis.port}", "balanced": True},
        "push": {"allow": ["127.0.0.1"]},
    }
    config = lab.config("agents", fleet.settings() | shared)
    gateways = await asyncio.gather(lab.gateway(config), lab.gateway(config))
    traffic, saboteur = Traffic(lab.http, (await start_nginx(lab, gateways)).url, seed), Saboteur(seed)
    tasks = Tasks(traffic, lab.port())
    receiver = web.ServerRunner(web.Server(tasks.receive, access_log=None))
    await receiver.setup()
    try:
        await web.TCPSite(receiver, "127.0.0.1", tasks.port, backlog=1024).start()
        share = -(-calls // (3 * rounds + 1))
        async with traffic.flowing(tasks.place):
            for _ in range(rounds):
                await traffic.advance(share)
                await saboteur.strike(DRAIN, "replica", saboteur.random.choice(gateways))
                await traffic.advance(share)
                await saboteur.strike(KILL_GATEWAY, "replica", saboteur.random.choice(gateways))
                await traffic.advance(share)
                await saboteur.strike(REDIS_DOWN, "redis", redis)
            await traffic.advance(share)
        with suppress(Failure):
            await until(tasks.all_notified, "the last webhooks", seconds=60, every=0.5)
    finally:
        await receiver.cleanup()

    evidence = Evidence(traffic.calls, fleet.entries("ran"), saboteur.faults)
    live = Check("every kind of fault met live calls", struck(evidence))
    shed = [evidence.tell(call, answer) for call, answer in evidence.answers() if answer.outcome == "OVERLOADED"]
    return evidence, [*invariants(evidence), *tasks.checks(evidence), Check("no drain turned a call away", shed), live]
