import sys
from pathlib import Path

import pytest

from tests.harness import free_port

MIB = 1 << 20


def resident(gateway):
    return int(Path(f"/proc/{gateway.process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
@pytest.mark.parametrize(("skill", "reason"), [("unknown", "NO_ROUTE"), ("down", "AGENT_UNAVAILABLE")])
async def test_the_content_of_failed_calls_does_not_pile_up(spawn, skill, reason):
    down = {"type": "http", "url": f"http://127.0.0.1:{free_port()}", "retry": {"attempts": 1}}
    gateway = await spawn(gateway={"max_memory": "32MiB"}, agents={"down": down})
    idle = resident(gateway)
    for _ in range(120):
        assert (await gateway.error("skill.execute", skill=skill, content="x" * 900_000)).reason == reason
    assert resident(gateway) - idle < 2 * 32 * MIB
