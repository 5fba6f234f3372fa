"""Handing an outcome to a caller who may have stopped waiting."""

import asyncio
from typing import Any


def settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
