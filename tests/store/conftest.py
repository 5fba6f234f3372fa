import pytest

from gateway.store.backends import create_store


@pytest.fixture
def open_store(stack):
    async def open_store(location, retention=3600):
        store = create_store(str(location), retention)
        await store.open()
        stack.push_async_callback(store.close)
        return store

    return open_store
