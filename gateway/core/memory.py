"""The `max_memory` budget: one count of the bytes of content held, and the rules for who waits when it is high.

Each kind of holder stops at its own share, so that those who free memory can go on after those who add to it have
stopped: first large requests and reads, then agents' answers, and last small calls.
"""

import asyncio
from collections.abc import Callable

from gateway.core.failure import Failure, Reason

UNCOUNTED = 4096
"""Content up to this size weighs less than the call that it belongs to, whatever is in it."""
SMALL = 64 * 1024
"""A request or a reply up to this size never waits for memory."""
READ_BUFFER = SMALL // 2
"""aiohttp stops reading a socket once twice this is unread. That is not counted, and each waiting call has its own."""
REQUEST_SHARE = 5 / 8
ANSWER_SHARE = 3 / 4
SMALL_ANSWER_SHARE = 7 / 8
LEASE_SHARE = 1 / 2
"""The most that one call waits for. One that is larger than the budget can then run, with it nearly to itself."""
UPLOAD_SHARE = 1 / 4
"""Bodies that are still arriving. They are counted apart, or requests that wait to be parsed would block each other."""
BUFFER_SHARE = 1 / 8
MAX_BUFFER = 32 * 1024 * 1024
ADMISSION_TIMEOUT = 30.0
TURN_TIMEOUT = 1.0
"""How long an answer that is read past the budget keeps the others waiting. Its agent may have gone quiet."""
_COPIES = 2
"""A result has its text twice: as `text`, and in its artifacts."""
_WAITER_BYTES = 2 * 1024 * 1024
"""A waiting request has part of its body in its connection's buffers, so the budget allows one for each 2 MiB."""


BufferSize = Callable[[], int]
"""`Memory.buffer_size`, which a reload may change."""


def out_of_memory() -> Failure:
    message = "The gateway holds as much content as its max_memory allows. Try again shortly."
    return Failure(Reason.OVERLOADED, message, retry_after=1)


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.arriving = 0
        self.on_charge: Callable[[int], None] | None = None
        """Told the size of any content past `UNCOUNTED` as it is counted."""
        self._waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._queued_requests = 0
        self._turn: Lease | None = None
        self._turn_timer: asyncio.TimerHandle | None = None

    @property
    def full(self) -> bool:
        """Whether even a small call must be refused."""
        return self.held >= self.limit

    @property
    def contended(self) -> bool:
        """Whether any request is waiting for room."""
        return self._queued_requests > 0

    def buffer_size(self) -> int:
        """For each buffer that outlives calls: the store's backlog, topics, and webhook posts.

        They are counted apart, or a store, a subscriber or a webhook that is away would shut out all calls.
        """
        return min(int(self.limit * BUFFER_SHARE), MAX_BUFFER)

    def lease(self) -> "Lease":
        return Lease(self)

    async def begin_upload(self, size: int) -> None:
        """Wait for room for a body that is about to be read, or raise OVERLOADED. `end_upload` gives it back."""

        def take() -> bool:
            if self.arriving and self.arriving + size > self.limit * UPLOAD_SHARE:
                return False
            self.arriving += size
            return True

        await self.admit(take, lambda: self.end_upload(size))

    def end_upload(self, size: int) -> None:
        self.arriving -= size
        self.wake()

    async def admit(self, take: Callable[[], bool], undo: Callable[[], None] | None = None) -> None:
        """Wait, for a bounded time and in a bounded queue, until `take` succeeds."""
        if take():
            return
        if self._queued_requests >= max(self.limit // _WAITER_BYTES, 16):
            raise out_of_memory()
        self._queued_requests += 1
        try:
            async with asyncio.timeout(ADMISSION_TIMEOUT):
                await self.until(take, undo)
        except TimeoutError:
            raise out_of_memory() from None
        finally:
            self._queued_requests -= 1

    async def until(self, take: Callable[[], bool], undo: Callable[[], None] | None = None) -> None:
        """`take` is tried whenever memory is freed. If it succeeded for a waiter that has left, `undo` is called."""
        taken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[taken] = take
        try:
            await taken
        except asyncio.CancelledError:
            if undo and not taken.cancelled():
                undo()
            raise
        finally:
            self._waiting.pop(taken, None)

    def wake(self) -> None:
        for taken, take in self._waiting.items():
            if not taken.done() and take():
                taken.set_result(None)

    def take_turn(self, lease: "Lease") -> bool:
        """Past their share, answers are read one at a time. Halves of many answers could otherwise fill the budget."""
        if self._turn is None:
            self._turn = lease
            # Turns that time out add to what is held, so they come more slowly the further past the limit it is.
            timeout = TURN_TIMEOUT * (1 + 200 * max(self.held / self.limit - 1, 0))
            self._turn_timer = asyncio.get_running_loop().call_later(timeout, self.end_turn, lease)
        return self._turn is lease

    def end_turn(self, lease: "Lease") -> None:
        if self._turn is lease and self._turn_timer:
            self._turn_timer.cancel()
            self._turn = None
        if self._waiting:
            self.wake()


class Lease:
    """What one holder has of the budget. Its creation, and each `keep`, is matched by one `release`."""

    __slots__ = ("memory", "size", "users")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.size = 0
        self.users = 1

    def charge(self, size: int) -> None:
        """Count content that is in memory already, and cannot be refused."""
        if self.users:
            self.size += size
            self.memory.held += size
            if size > UNCOUNTED and self.memory.on_charge:
                self.memory.on_charge(size)

    def refund(self, size: int) -> None:
        self.charge(-min(size, self.size))
        self.memory.wake()

    def replace(self, size: int) -> None:
        """Count this in place of what was held, or beside it while another user still holds that."""
        more = size - self.size if self.users == 1 else size
        if more < 0:
            self.refund(-more)
        else:
            self.charge(more)

    def try_charge(self, size: int) -> bool:
        """Count the content of new work if there is room for it."""
        size = self.capped(size)
        if self.memory.held + size > self.memory.limit * REQUEST_SHARE:
            return False
        self.charge(size)
        return True

    async def reserve(self, size: int) -> None:
        """`try_charge`, with a wait for room. Raises OVERLOADED."""
        await self.memory.admit(lambda: self.try_charge(size))

    def capped(self, more: int) -> int:
        return max(min(more, int(self.memory.limit * LEASE_SHARE) - self.size), 0)

    def keep(self) -> None:
        """Hold on to this for one more user, such as a run that may outlive its request."""
        if not self.users:
            self.memory.held += self.size
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.memory.held -= self.size
            self.memory.end_turn(self)


class Intake:
    """One agent's answer as it arrives. A reply that replaces an earlier one, as in polling, does not count again."""

    __slots__ = ("_charged", "_lease", "_streamed")

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._charged = 0
        self._streamed = 0

    async def grow_to(self, size: int) -> None:
        """This may wait, which holds the agent back, but it never fails."""
        await self._hold(_COPIES * size)

    def count(self, size: int) -> None:
        """For an answer that is in memory already, where waiting would hold nothing back."""
        more = self._lease.capped(_COPIES * size - self._charged)
        self._charged += more
        self._lease.charge(more)

    async def _hold(self, size: int) -> None:
        lease, memory = self._lease, self._lease.memory

        def take() -> bool:
            more = lease.capped(size - self._charged)
            share = ANSWER_SHARE if size > _COPIES * SMALL else SMALL_ANSWER_SHARE
            if memory.held + more > memory.limit * share and lease.users and not memory.take_turn(lease):
                return False
            self._charged += more
            lease.charge(more)
            return True

        if size > self._charged and not take():
            await memory.until(take)

    async def add(self, size: int) -> None:
        """`grow_to`, for one more piece of a stream."""
        self._streamed += size if size <= 4 * UNCOUNTED else _COPIES * size  # small events are mostly their envelopes
        await self._hold(self._streamed)

    def shrink_to(self, size: int) -> None:
        """The stream has left only this much, since its events replaced one another."""
        self._streamed = size = _COPIES * size
        if size < self._charged:
            self._lease.refund(self._charged - size)
            self._charged = size
