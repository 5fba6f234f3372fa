import pytest

from tests.push.hooks import Hook


@pytest.fixture
async def hook(aiohttp_server):
    hook = Hook()
    hook.url = str((await aiohttp_server(hook.app)).make_url("/hook"))
    return hook
