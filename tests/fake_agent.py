"""A scriptable A2A agent on a loopback socket. It shares no code with the gateway.

    from tests import fake_agent as fake

    async with fake.FakeAgent(name="billing", skills=["refund"], version="0.3") as agent:   # or start() and stop()
        agent.queue(fake.http(503, {"Retry-After": "0"}))                # the first send
        agent.queue(fake.ack(), fake.reset(), fake.chunks("a", "b"))     # the second
        agent.queue(fake.http(500), on="GetTask")                        # any 1.0 method name, or "card"
        agent.always(fake.sleep(0.1))                                    # whenever the queue is empty

A script is a row of steps. It runs in the background, so it outlives its connection; only a cancel ends it early.
When the steps run out, a task that has no output yet gets an echo of the message's parts, and a task that has not
ended or asked is completed. A send that was turned away before any work began starts no task. Scripts for other
methods run ahead of the usual answer. Steps take A2A 1.0 shapes whatever the version; a part may be a plain string.

    time        sleep(seconds), wait(asyncio_event), hang()
    the task    ack(), work(), progress(*parts), artifact(*parts), chunks(*parts), echo(), bare(*parts)
    its end     complete(*parts), ask(*parts), fail(*parts), status(state, *parts)
    quirks      polled(), ignore_return_immediately(), no_task_event(), repeat_question(), event(stream_response)
    the wire    http(status, headers, body), reset(), close(), rpc_error(code, form=...), raw(bytes), result(value)

`reset()` alone breaks the connection before any work, after `work()` with the work done but not acknowledged, and
after `ack()` with the task's id sent. Any `async def step(turn)` is a step too: see `Turn`.

What happened is in `card_fetches`, `calls` and `sends` (lists of `Call`), `executions` (the 1.0 message of each send
that began work), `cancels` (task ids) and `tasks` (by id, in 1.0). `await agent.until(condition)` waits for it.
`card` and the constructor's options are attributes that a test may change. `start()` after `stop()` takes the same
port and keeps the tasks. Like real agents, this one removes no duplicates, ignores `historyLength`, lists every task
to anyone, and in 1.0 insists on `A2A-Version: 1.0`.
"""

import asyncio
import hashlib
import json
import uuid
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from tests.harness import free_port

METHODS_03 = {
    "message/send": "SendMessage",
    "message/stream": "SendStreamingMessage",
    "tasks/get": "GetTask",
    "tasks/list": "ListTasks",
    "tasks/cancel": "CancelTask",
    "tasks/resubscribe": "SubscribeToTask",
    "agent/getAuthenticatedExtendedCard": "GetExtendedAgentCard",
}
SENDS = ("SendMessage", "SendStreamingMessage")
ENDED = ("completed", "failed", "canceled", "rejected")
SETTLED = (*ENDED, "input-required", "auth-required")
FILE_FIELDS = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
KINDS_03 = {"task": "task", "message": "message", "statusUpdate": "status-update", "artifactUpdate": "artifact-update"}


@dataclass
class Call:
    """One request. `method` and `params` are as they came; `name` and `message` are their 1.0 forms."""

    path: str
    headers: Mapping[str, str]
    peer: Any
    method: str = "card"
    name: str = "card"
    params: dict = field(default_factory=dict)
    id: Any = None
    message: dict | None = None

    @property
    def text(self):
        return "".join(part.get("text", "") for part in self.message["parts"])


@dataclass(eq=False)
class FakeAgent:
    name: str = "fake"
    skills: Any = ("echo",)  # ids, or whole AgentSkill objects
    version: str = "1.0"
    streaming: bool = True
    sequential_ids: bool = False  # task-1 and context-1, so that two agents collide
    etag: bool = False
    extended_skills: Any = None  # skills that only the extended card shows
    require: Mapping[str, str] | None = None  # headers without which a call gets 401
    private_card: bool = False  # the card needs those headers too
    tenant: str | None = None
    path: str = "/"
    card_path: str | None = "/.well-known/agent-card.json"
    newline: str = "\n"
    timestamp: str = "2027-01-01T00:00:00Z"
    final: bool | None = None  # what every 0.3 status update claims, in place of the truth
    response_headers: Mapping[str, str] = field(default_factory=dict)
    max_body: int = 64 * 1024 * 1024  # larger requests get an HTML 413
    keepalive: float = 75
    ssl: Any = None
    host: str = "127.0.0.1"
    port: int = field(default_factory=free_port)  # so that no other test takes it while this agent is stopped
    card: Any = None  # built at the first start unless given

    def __post_init__(self):
        self.card_fetches, self.calls, self.executions, self.cancels = [], [], [], []
        self.tasks = {}
        self.turns = set()
        self._queued = defaultdict(deque)
        self._defaults = {}
        self._jobs = {}
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self.ssl else 'http'}://{self.host}:{self.port}"

    @property
    def sends(self):
        return [call for call in self.calls if call.name in SENDS]

    def queue(self, *steps, on="send", times=1):
        self._queued[on].extend([steps] * times)
        return self

    def always(self, *steps, on="send"):
        self._defaults[on] = steps
        return self

    def state_of(self, task_id):
        return _short(self.tasks[task_id]["status"]["state"])

    async def until(self, condition, timeout=5):
        async with asyncio.timeout(timeout):
            while not condition():
                await asyncio.sleep(0.005)

    async def start(self):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, keepalive_timeout=self.keepalive)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, ssl_context=self.ssl, backlog=1024).start()
        if self.card is None:
            self.card = self._build_card()
        return self

    async def stop(self, keep_working=False):
        """Breaks every connection. With `keep_working` the scripts run on, as behind a network outage."""
        for turn in list(self.turns):
            turn.abort()
        if self._runner:
            runner, self._runner = self._runner, None
            await runner.cleanup()
        if not keep_working:
            for job in self._jobs:
                job.cancel()
            await asyncio.gather(*self._jobs, return_exceptions=True)

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.stop()

    def new_id(self, kind):
        return f"{kind}-{len(self.tasks) + 1 if self.sequential_ids else uuid.uuid4()}"

    def _build_card(self):
        card = {
            "name": self.name,
            "description": f"The {self.name} agent",
            "version": "1.0.0",
            "capabilities": {"streaming": self.streaming},
            "defaultInputModes": ["text/plain"],
            "defaultOutputModes": ["text/plain"],
            "skills": [skill(item) for item in self.skills],
        }
        url, extended = self.url + self.path, self.extended_skills is not None
        if self.version == "0.3":
            return card | {"url": url, "protocolVersion": "0.3.0", "supportsAuthenticatedExtendedCard": extended}
        card["capabilities"]["extendedAgentCard"] = extended
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return card | {"supportedInterfaces": [interface | ({"tenant": self.tenant} if self.tenant else {})]}

    async def _handle(self, request):
        call = Call(request.path, request.headers.copy(), request.transport.get_extra_info("peername"))
        body = await request.read()
        if request.method == "GET":
            self.card_fetches.append(call)
            if request.path != self.card_path:
                return web.Response(status=404)
        elif request.path != self.path:
            return web.Response(status=404)
        else:
            rpc = json.loads(body)
            call.method, call.params, call.id = rpc["method"], rpc.get("params") or {}, rpc.get("id")
            call.name = METHODS_03.get(call.method, call.method)
            if call.name in SENDS:
                message = call.params["message"]
                call.message = _message_from_03(message) if call.method in METHODS_03 else message
            self.calls.append(call)
        if len(body) > self.max_body:
            return web.Response(status=413, text="<html>Payload Too Large</html>", content_type="text/html")
        guarded = self.require and (self.private_card or call.name != "card")
        if guarded and any(request.headers.get(name) != value for name, value in self.require.items()):
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        turn = Turn(self, call, request)
        job = asyncio.create_task(self._run(turn))
        self._jobs[job] = turn
        job.add_done_callback(self._jobs.pop)
        return await asyncio.shield(turn.response)

    async def _run(self, turn):
        try:
            if refusal := self._refusal(turn.call):
                await turn.send({"error": {"code": refusal[0], "message": refusal[1]}})
                return
            on = "send" if turn.call.name in SENDS else turn.call.name
            for step in self._queued[on].popleft() if self._queued[on] else self._defaults.get(on, ()):
                await step(turn)
            if on == "send":
                await turn.finish()
            elif turn.has_written:
                await turn.end()
            elif turn.open:
                await self._answer(turn)
        except Exception:
            turn.abort()
            raise

    def _refusal(self, call):
        if call.name == "card":
            return None
        if call.method not in (METHODS_03 if self.version == "0.3" else METHODS_03.values()):
            return -32601, "Method not found"
        if self.version == "1.0" and call.headers.get("A2A-Version") != "1.0":
            return -32009, "Version not supported"
        if call.name in ("SendStreamingMessage", "SubscribeToTask") and not self.streaming:
            return -32004, "Streaming is not supported"
        if call.name == "GetExtendedAgentCard" and self.extended_skills is None:
            return -32007, "There is no extended card"
        task_id = call.message.get("taskId") if call.message else call.params.get("id")
        if call.name == "CancelTask":
            self.cancels.append(task_id)
        if task_id and task_id not in self.tasks:
            return -32001, "Task not found"
        if task_id and call.name != "GetTask" and self.state_of(task_id) in ENDED:
            return -32002 if call.name == "CancelTask" else -32004, "The task has ended"
        return None

    async def _answer(self, turn):
        name, task = turn.call.name, self.tasks.get(turn.call.params.get("id"))
        if name == "card":
            body = json.dumps(self.card).encode()
            headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:16]}"'} if self.etag else {}
            fresh = self.etag and turn.call.headers.get("If-None-Match") == headers["ETag"]
            turn.respond(304 if fresh else 200, {"Content-Type": "application/json", **headers}, b"" if fresh else body)
        elif name == "GetExtendedAgentCard":
            await turn.send(
                {"result": self.card | {"skills": [*self.card["skills"], *map(skill, self.extended_skills)]}}
            )
        elif name == "ListTasks":
            await turn.send({"result": {"tasks": [self.task_on_wire(task) for task in self.tasks.values()]}})
        elif name == "SubscribeToTask":
            turn.task = task
            await turn.tell({"task": task})
        else:
            if name == "CancelTask" and self.state_of(task["id"]) not in ENDED:
                for job, other in self._jobs.items():
                    if other.task is task:
                        job.cancel()
                await self.set_status(task, "canceled")
            await turn.send({"result": self.task_on_wire(task)})

    async def set_status(self, task, state, parts=(), **extra):
        if "message" in task["status"]:
            task["history"].append(task["status"]["message"])
        task["status"] = {"state": _wire(state), "timestamp": self.timestamp}
        if parts:
            task["status"]["message"] = _agent_message(parts, **_ids(task))
        await self.publish(task, {"statusUpdate": {**_ids(task), "status": task["status"], **extra}})
        if state in SETTLED:
            for turn in self._following(task):
                await turn.end()

    async def publish(self, task, event):
        for turn in self._following(task):
            if turn.streams:
                await turn.tell(event)

    def _following(self, task):
        return [turn for turn in self.turns if turn.task is task]

    def task_on_wire(self, task):
        return self.on_wire({"task": task}) if self.version == "0.3" else task

    def on_wire(self, event):
        if self.version != "0.3":
            return event
        [(kind, body)] = event.items()
        body = _to_03(body) | {"kind": KINDS_03[kind]}
        if kind == "statusUpdate":
            body["final"] = body["status"]["state"] in SETTLED if self.final is None else self.final
        return body


class Turn:
    """One request while it is served: its `call`, its `task` once work has begun, and its connection."""

    def __init__(self, agent, call, request):
        self.agent, self.call, self.task = agent, call, None
        self.streams = call.name in ("SendStreamingMessage", "SubscribeToTask")
        configuration = call.params.get("configuration") or {}
        self.immediate = configuration.get("returnImmediately") is True or configuration.get("blocking") is False
        self.acknowledged = self.has_output = False
        self.response = asyncio.get_running_loop().create_future()
        self._request, self._stream = request, None
        agent.turns.add(self)

    @property
    def open(self):
        return not self.response.done()

    @property
    def has_written(self):
        return self._stream is not None

    def work(self):
        if self.task is not None:
            return
        agent, message = self.agent, self.call.message
        agent.executions.append(message)
        if task := agent.tasks.get(message.get("taskId")):
            task["history"] += [task["status"]["message"]] if "message" in task["status"] else []
        else:
            context_id = message.get("contextId") or agent.new_id("context")
            task = {"id": agent.new_id("task"), "contextId": context_id, "history": []}
            agent.tasks[task["id"]] = task
        task["status"] = {"state": _wire("working" if "status" in task else "submitted"), "timestamp": agent.timestamp}
        task["history"].append(message | _ids(task))
        self.task = task

    async def ack(self):
        self.work()
        if not self.acknowledged:
            self.acknowledged = True
            if self.streams or self.immediate:
                await self.tell({"task": self.task})

    async def status(self, state, *parts, **extra):
        await self.ack()
        await self.agent.set_status(self.task, state, parts, **extra)

    async def artifact(self, *parts, id=None, append=False, last=True, **extra):
        await self.ack()
        self.has_output = True
        held = self.task.setdefault("artifacts", [])
        chunk = {"artifactId": id or f"artifact-{len(held) + 1}", "parts": _parts(parts), **extra}
        earlier = next((item for item in held if item["artifactId"] == chunk["artifactId"]), None)
        if earlier is None:
            held.append(chunk | {"parts": [*chunk["parts"]]})
        elif append:
            earlier["parts"] += chunk["parts"]
        else:
            earlier.update(chunk, parts=[*chunk["parts"]])
        update = {**_ids(self.task), "artifact": chunk, "append": append, "lastChunk": last}
        await self.agent.publish(self.task, {"artifactUpdate": update})

    async def finish(self):
        if self.task is None and (self.has_written or not self.open):
            await self.end()
        elif self.task is None or self.agent.state_of(self.task["id"]) not in SETTLED:
            if not self.has_output:
                await self.artifact(*self.call.message["parts"])
            await self.status("completed")

    async def tell(self, event):
        await self.send({"result": self.agent.on_wire(event)}, as_event=self.streams)

    async def send(self, member, as_event=False, event_name=None):
        """Sends a JSON-RPC result or error, as an event or as the whole body."""
        text = json.dumps({"jsonrpc": "2.0", "id": self.call.id, **member}, ensure_ascii=False)
        body = text.encode(errors="backslashreplace")  # U+2028 goes raw, and half a surrogate pair escaped
        if as_event or self._stream is not None:
            lines = [b"event: " + event_name.encode()] if event_name else []
            await self.write(self.agent.newline.encode().join([*lines, b"data: " + body, b"", b""]))
        else:
            self.respond(200, {"Content-Type": "application/json"}, body)

    async def write(self, data, content_type="text/event-stream"):
        if not self.open:
            return
        with suppress(ConnectionError):
            if self._stream is None:
                self._stream = web.StreamResponse(headers={"Content-Type": content_type, **self.agent.response_headers})
                await self._stream.prepare(self._request)
            await self._stream.write(data)

    def respond(self, status, headers, body):
        self._release(web.Response(status=status, headers={**self.agent.response_headers, **headers}, body=body))

    async def end(self):
        """Ends the response cleanly: a stream where it stands, any other with the task as it is."""
        if self._stream is None and self.task is not None:
            await self.tell({"task": self.task})
        self._release(web.Response())

    async def reset(self):
        if self._stream is not None:
            await asyncio.sleep(0.05)  # a client may discard what arrives together with the break
        self.abort()

    def abort(self):
        if self.open and self._request.transport:
            self._request.transport.abort()
        self._release(web.Response())

    def _release(self, response):
        self.agent.turns.discard(self)
        if self.open:
            self.response.set_result(response if self._stream is None else self._stream)


def skill(item):
    return {"id": item, "name": item, "description": f"Does {item}", "tags": [item]} if isinstance(item, str) else item


def sleep(seconds):
    return lambda turn: asyncio.sleep(seconds)


def wait(gate):
    return lambda turn: gate.wait()


def hang():
    return wait(asyncio.Event())


def ack():
    """Starts the task and, unless the send blocks, tells the caller its id."""
    return Turn.ack


def work():
    """Starts the task and tells nobody."""

    async def step(turn):
        turn.work()

    return step


def status(state, *parts, **extra):
    return lambda turn: turn.status(state, *parts, **extra)


def progress(*parts):
    return status("working", *parts)


def complete(*parts):
    """Completes the task with no echo; parts become its status message."""
    return status("completed", *parts)


def ask(*parts):
    return status("input-required", *(parts or ["Which one?"]))


def fail(*parts):
    return status("failed", *(parts or ["It went wrong"]))


def artifact(*parts, **options):
    """Options: `id`, `append`, `last`, and any field of an artifact."""
    return lambda turn: turn.artifact(*parts, **options)


def echo():
    return lambda turn: turn.artifact(*turn.call.message["parts"])


def chunks(*parts, id="chunks", delay=0):
    """One artifact, in an event per part."""

    async def step(turn):
        for index, part in enumerate(parts):
            await turn.artifact(part, id=id, append=index > 0, last=index == len(parts) - 1)
            await asyncio.sleep(delay)

    return step


def bare(*parts, **extra):
    """Answers with a message and no task; with no parts, an echo."""

    async def step(turn):
        message = turn.call.message
        if turn.task is None:
            turn.agent.executions.append(message)
        context = {"contextId": message["contextId"]} if "contextId" in message else {}
        await turn.tell({"message": _agent_message(parts or message["parts"], **context | extra)})
        await turn.end()

    return step


def polled():
    """Answers `submitted` at once, however it was asked, and works on."""

    async def step(turn):
        await turn.ack()
        await turn.end()

    return step


def ignore_return_immediately():
    async def step(turn):
        turn.immediate = False

    return step


def no_task_event():
    """The stream begins with an update."""

    async def step(turn):
        turn.acknowledged = True

    return step


def repeat_question():
    """A follow-up's stream begins with the task as it was before the answer came."""

    async def step(turn):
        if turn.streams:
            await turn.tell({"task": turn.agent.tasks[turn.call.message["taskId"]]})
            turn.acknowledged = True
        turn.work()

    return step


def event(stream_response):
    """Sends a 1.0 event in the agent's version, without changing any task."""
    return lambda turn: turn.tell(stream_response)


def result(value):
    """Sends any value as the JSON-RPC result, untranslated."""
    return lambda turn: turn.send({"result": value}, as_event=turn.streams)


def http(status, headers=None, body=None):
    """A 503 says by default that it has no upstream. A bare one is retried only if the machine is quick."""
    if body is None:
        body = "no healthy upstream" if status == 503 and not headers else b""

    async def step(turn):
        turn.respond(status, headers or {}, body.encode() if isinstance(body, str) else body)

    return step


def reset():
    return Turn.reset


def close():
    """Ends the response cleanly, whatever state the task is in."""
    return Turn.end


def raw(data, content_type="text/event-stream"):
    """Writes bytes under HTTP 200 and leaves the response open. Alone in a script, they are the whole body."""
    return lambda turn: turn.write(data, content_type)


def rpc_error(code=-32603, message="Internal error", data=None, form="json"):
    """A stream carries it in the `form` "json" (a body), "data" or "event" (events), or "cut" (it just breaks off)."""
    error = {"code": code, "message": message} | ({} if data is None else {"data": data})

    async def step(turn):
        if form == "cut":
            await turn.write(b"")
            await turn.reset()
            return
        await turn.send({"error": error}, turn.streams and form != "json", "error" if form == "event" else None)
        await turn.end()

    return step


def _wire(state):
    return "TASK_STATE_" + state.upper().replace("-", "_")


def _short(state):
    return state.removeprefix("TASK_STATE_").lower().replace("_", "-")


def _ids(task):
    return {"taskId": task["id"], "contextId": task["contextId"]}


def _parts(parts):
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _agent_message(parts, **extra):
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": _parts(parts), **extra}


def _to_03(value):
    if isinstance(value, list):
        return [_to_03(item) for item in value]
    nested = ("status", "message", "history", "artifact", "artifacts")
    value = {name: _to_03(item) if name in nested else item for name, item in value.items()}
    if "state" in value:
        value["state"] = _short(value["state"])
    if "role" in value:
        value |= {"role": value["role"].removeprefix("ROLE_").lower(), "kind": "message"}
    if "parts" in value:
        value["parts"] = [_part_to_03(dict(part)) for part in value["parts"]]
    return value


def _part_to_03(part):
    if "text" in part or "data" in part:
        return part | {"kind": "text" if "text" in part else "data"}
    file = {old: part.pop(new) for new, old in FILE_FIELDS.items() if new in part}
    return part | {"kind": "file", "file": file}


def _message_from_03(message):
    parts = [
        {name: item for name, item in part.items() if name not in ("kind", "file")}
        | {new: part["file"][old] for new, old in FILE_FIELDS.items() if old in part.get("file", ())}
        for part in message["parts"]
    ]
    rest = {name: item for name, item in message.items() if name != "kind"}
    return rest | {"role": "ROLE_" + message["role"].upper(), "parts": parts}
