import threading

from gateway.telemetry import lines
from gateway.telemetry.lines import LineWriter
from tests.harness import eventually


class Disk:
    def __init__(self, most=1 << 30):
        self.data, self.most, self.full = bytearray(), most, False
        self.moving = threading.Event()
        self.moving.set()
        self.failures = 0

    def write(self, data):
        self.moving.wait()
        if self.full:
            self.failures += 1
            raise OSError(28, "No space left on device")
        self.data += data[: self.most]
        return min(len(data), self.most)

    def writer(self):
        writer = LineWriter(self.write, lambda count: writer.put(f"lost {count}"))
        return writer


async def test_a_line_appears_without_a_close():
    disk = Disk()
    writer = disk.writer()
    for expected in (b"one\n", b"one\none\n"):
        writer.put("one")
        await eventually(lambda expected=expected: disk.data == expected)
    assert writer.close()


def test_closing_writes_every_line_in_order_even_through_short_writes():
    disk = Disk(most=7)
    writer = disk.writer()
    for number in range(1000):
        writer.put(str(number))
    assert writer.close()
    assert disk.data.decode().splitlines() == [str(number) for number in range(1000)]


def test_a_stalled_disk_costs_bounded_memory_and_the_loss_is_reported(monkeypatch):
    monkeypatch.setattr(lines, "MAX_WAITING", 1000)
    disk = Disk()
    disk.moving.clear()
    writer = disk.writer()
    for _ in range(500):
        writer.put("x" * 100)
    disk.moving.set()
    assert writer.close()
    assert disk.data.decode().splitlines() == ["x" * 100] * 11 + ["lost 489"]


async def test_lines_wait_out_a_full_disk():
    disk = Disk()
    disk.full = True
    writer = disk.writer()
    writer.put("kept")
    await eventually(lambda: disk.failures)
    disk.full = False
    assert writer.close()
    assert disk.data == b"kept\n"


def test_closing_gives_up_on_a_disk_that_never_answers(monkeypatch):
    monkeypatch.setattr(lines, "CLOSE_TIMEOUT", 0.05)
    disk = Disk()
    disk.moving.clear()
    writer = disk.writer()
    writer.put("stuck")
    assert not writer.close()
    disk.moving.set()
