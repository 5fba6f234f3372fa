import asyncio
import inspect

import pytest

from gateway import AsyncClient, Client


class Either:
    """Gives the blocking client the async one's interface, so that one test covers both."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        method = getattr(self.target, name)

        async def call(*arguments, **keywords):
            if type(self.target).__name__.startswith("Async"):
                value = method(*arguments, **keywords)
                if name == "start":
                    await value.started()
                elif inspect.isawaitable(value):
                    value = await value
            else:
                value = await asyncio.to_thread(method, *arguments, **keywords)
            return Either(value) if name in ("start", "stream", "subscribe") else value

        return call if callable(method) else method

    async def __aiter__(self):
        if hasattr(self.target, "__aiter__"):
            async for event in self.target:
                yield event
        else:
            events = iter(self.target)
            while event := await asyncio.to_thread(next, events, None):
                yield event

    async def wait(self):
        return await (self.target if inspect.isawaitable(self.target) else asyncio.to_thread(self.target.wait))

    async def hang_up(self):
        await self.target.aclose() if hasattr(self.target, "aclose") else self.target.close()


@pytest.fixture(params=[Client, AsyncClient])
def connect(request, stack):
    def connect(url, *arguments, **keywords):
        client = Either(request.param(str(url), *arguments, **keywords))
        stack.push_async_callback(client.close)
        return client

    return connect
