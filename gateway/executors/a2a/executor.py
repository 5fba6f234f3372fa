"""One replica of an A2A agent: its card, its calls and its tasks."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from multidict import CIMultiDict
from yarl import URL

from gateway.a2a.card import Card, read_card
from gateway.a2a.hints import CHAIN, read_via, task_params
from gateway.a2a.translate import V1
from gateway.core.background import Background
from gateway.core.codec import Json, loads
from gateway.core.executor import Offer, TaskHolder
from gateway.core.failure import Again, AgentError, Failure
from gateway.core.request import AgentRequest, SkillRequest
from gateway.core.result import Answer
from gateway.executors.a2a.client import CARD, Client, StreamingRefused
from gateway.executors.a2a.exchange import Exchange
from gateway.executors.a2a.jsonrpc import JsonRpcClient
from gateway.executors.a2a.location import card_locations, endpoint_of, folder_of
from gateway.transport import failures
from gateway.transport.remote import Remote

_NO_CARD_HERE = frozenset({400, 401, 403, 404, 405, 410})
# An agent that answers with these no longer speaks the version that its card said.
_WRONG_VERSION = (-32009, -32601)
_CONTEXT_REFUSED = (-32602, -32001)


class Overrides(NamedTuple):
    endpoint: str | None
    protocol: str | None
    stream: bool | None


class A2AExecutor(TaskHolder):
    type = "a2a"
    discovers = True

    def __init__(self, url: URL, remote: Remote, overrides: Overrides, background: Background) -> None:
        self.card: Card | None = None
        self._url = url
        self._remote = remote
        self._overrides = overrides
        self._background = background
        self._locations = card_locations(url)
        self._found = 0
        self._public: Card | None = None
        self._etag: str | None = None
        self._client: Client | None = None
        self._takes_contexts = True
        self._streams = True
        """False once the agent has turned out to have no streaming method, until its card changes."""

    async def execute(self, request: SkillRequest) -> Answer:
        if not request.details.proposed:
            return await self._exchange(request)
        if self._takes_contexts:
            answer = await self._exchange(request)
            if answer.reply.get("error", {}).get("code") not in _CONTEXT_REFUSED or request.run.acknowledged():
                return answer
        # An agent may refuse a conversation that it did not name itself. It has then started nothing.
        unnamed = request.details._replace(context_id=None, proposed=False)
        answer = await self._exchange(SkillRequest(request.call, unnamed, request.run))
        self._takes_contexts = self._takes_contexts and "error" in answer.reply
        return answer

    async def get(self, request: AgentRequest, history_length: int | None = None) -> Json:
        client = self._client or await self._connect()
        params = task_params(request, history_length)
        if client.protocol == V1:
            params.pop("metadata", None)  # 1.0 has no such field here, and strict agents refuse it
        return await client.task("GetTask", request.task_id or "", self._with_extensions(request), params)

    async def cancel(self, request: AgentRequest) -> Json:
        client = self._client or await self._connect()
        return await client.task(
            "CancelTask", request.task_id or "", self._with_extensions(request), task_params(request)
        )

    def _with_extensions(self, request: AgentRequest) -> AgentRequest:
        """Some servers demand their required extensions on reads too, and the gateway's own reads have no caller."""
        call = request.call
        required = [one["uri"] for one in self.card.extensions if one.get("required")] if self.card else []
        if call.origin.extensions or not required or not "".join(required).isprintable():
            return request
        return AgentRequest(call._replace(origin=call.origin._replace(extensions=",".join(required))), request.details)

    async def _exchange(self, request: SkillRequest) -> Answer:
        client = self._client or await self._connect()
        try:
            answer = await Exchange(client, request, self._background).run()
        except StreamingRefused:
            self._streams = False
            self._client = client = replace(client, streaming=False)
            answer = await Exchange(client, request, self._background).run()
        if "error" in answer.reply and answer.reply["error"]["code"] in _WRONG_VERSION:
            self._client, self._streams = None, True
        return answer

    async def probe(self) -> None:
        """Read the card again. On failure the last good one stays."""
        try:
            async with asyncio.timeout(self._remote.patience):
                await self._read_card()
        except TimeoutError:
            raise failures.unreachable(self._remote.agent, "did not serve its card in time.") from None
        except Failure as failure:
            if failure.ran:
                raise failures.unreachable(self._remote.agent, "broke off its card.", failure.detail) from None
            raise

    @property
    def offer(self) -> Offer | None:
        if (card := self.card) is None:
            return None
        about = {
            "protocol": card.protocol,
            "version": card.version,
            "inputModes": card.input_modes,
            "outputModes": card.output_modes,
            "extensions": [extension for extension in card.extensions if extension["uri"] != CHAIN],
        }
        return Offer(card.skills, card.description, about, read_via(card.extensions))

    def remembered(self) -> Json | None:
        """What `recall` needs in order to route as now, after a restart."""
        return {"card": self.card.document, "location": self._found} if self.card else None

    def recall(self, memory: Json) -> None:
        if self.card is None:
            self._found = min(memory["location"], len(self._locations) - 1)
            self.card = read_card(memory["card"])

    async def _connect(self) -> Client:
        endpoint, protocol, _ = self._overrides
        try:
            await self.probe()
        except Failure as failure:
            if not (self.card or protocol or (endpoint and failure.again is not Again.ANYWHERE)):
                raise
        return self._client or self._client_for(self.card)

    def _client_for(self, card: Card | None) -> Client:
        endpoint, protocol, stream = self._overrides
        if endpoint:
            url = self._url.join(URL(endpoint))
        else:
            url = endpoint_of(self._locations[self._found], card.url) if card else self._url
        streaming = self._streams and (stream if stream is not None else bool(card and card.streaming))
        protocol, tenant = (protocol or card.protocol, card.tenant) if card else (protocol or V1, None)
        return JsonRpcClient(self._remote, url, protocol, tenant, streaming)

    async def _read_card(self) -> None:
        problems = []
        for index in sorted(range(len(self._locations)), key=lambda index: index != self._found):
            problem = await self._read_public(index)
            if problem is None:
                break
            problems.append(problem)
        else:
            if self._overrides.endpoint or self._overrides.protocol:
                self._client = self._client_for(self.card)
                return
            telling = next((problem for problem in problems if problem != "HTTP 404"), problems[0])
            why = f"has no usable card ({telling}). Check its `url` and credentials, or set `protocol` and `skills`."
            raise failures.unreachable(self._remote.agent, why, again=Again.OTHER_REPLICA)
        card = self._public
        if card and card.extended and read_via(card.extensions) is None:
            card = await self._read_extended(card)
        if card != self.card:
            self.card, self._streams = card, True
        self._client = self._client_for(card)

    async def _read_public(self, index: int) -> str | None:
        """What is wrong with this location, if anything."""
        location = self._locations[index]
        headers = CIMultiDict({"Accept": "application/json", "A2A-Version": self._overrides.protocol or V1})
        if self._etag and index == self._found:
            headers["If-None-Match"] = self._etag
        response = await self._remote.send(location, headers)
        body = await self._remote.read(response)
        if response.status == 304 and "If-None-Match" in headers:
            return None
        if response.status in _NO_CARD_HERE or 300 <= response.status < 400:
            return f"HTTP {response.status}"
        if response.status != 200:
            raise failures.unreachable(self._remote.agent, f"answered HTTP {response.status} for its card.")
        try:
            card = read_card(loads(body))
        except ValueError as error:
            return str(error)[:200]
        # A gateway's root would take calls that were meant for one agent behind it.
        if read_via(card.extensions) is not None and folder_of(location) != folder_of(self._locations[0]):
            return "HTTP 404"
        self._public, self._found, self._etag = card, index, response.headers.get("ETag")
        return None

    async def _read_extended(self, public: Card) -> Card:
        try:
            return read_card((await self._client_for(public).ask(CARD, {}))["card"])
        except (AgentError, ValueError):
            return public
        except Failure as failure:
            if self.card and failure.again is Again.ANYWHERE:
                raise
            return public
