import pytest

from gateway.executors import AgentSettings
from tests.dispatch.scripted import Scripted


@pytest.fixture
async def runtime(serve):
    return (await serve(defaults={"retry": {"initial": "1ms"}})).runtime


@pytest.fixture
def add(runtime):
    def add(name, *outcomes, traits=(), **keys):
        executor = Scripted(outcomes or ["done"], traits)
        runtime.fleet.register(name, AgentSettings.model_validate({"skills": ["work"], **keys}), executor, False)
        return executor

    return add
