import pytest

from tests.push.hooks import ALLOW

FLOWS = {
    "flow": {"type": "workflow", "steps": [{"skill": "echo"}]},
    "outer": {"type": "workflow", "steps": [{"skill": "flow"}]},
    "router": {"type": "router", "router": {"skill": "echo"}, "routes": {"on": {"skill": "echo"}}},
}


@pytest.fixture
def restart(serve, worker, tmp_path):
    """Stops the last gateway, and starts one on the same store."""
    running = []

    async def restart(guard=None, **tables):
        if running:
            await running.pop().runtime.close()
        agents = {"a": {"url": worker.url}, **FLOWS}
        settings = {"store": str(tmp_path / "db"), "capture": "all", "default": "a"}
        guards = tables.pop("guards", {}) | ({"pii": guard} if guard else {})
        running.append(await serve(agents=agents, gateway=settings, guards=guards, push=ALLOW, **tables))
        return running[0]

    return restart
