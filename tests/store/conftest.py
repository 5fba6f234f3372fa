import pytest

from gateway.store.backends import create_store


@pytest.fixture
def open_store(stack):
    async def open_store(location, retention=3600, **options):
        store = create_store(str(location), retention, **options)
        await store.open()
        stack.push_async_callback(store.close)
        return store

    return open_store
