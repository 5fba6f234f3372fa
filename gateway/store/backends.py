"""Chooses the back end that a location names, and imports only that one."""

from gateway.store import Store, is_redis


def create_store(location: str, retention: float) -> Store:
    if is_redis(location):
        from gateway.store.redis import RedisStore

        return RedisStore(location, retention)
    from gateway.store.sqlite import SqliteStore

    return SqliteStore(location, retention)
