import re

from tests.harness import free_port


async def test_it_lists_health_skills_and_the_last_error(cli, agent, serve):
    one = await agent(skills=["[red]sum", "count"])
    gateway = await serve(agents={"one": {"url": one.url}, "gone": {"url": f"http://127.0.0.1:{free_port()}"}})
    done = await cli("agents", "--url", gateway.url)
    rows = [line.split() for line in done.out.splitlines()]
    assert done.code == 0
    assert rows[1:3] == [["one", "up", "a2a", "1.0", "0", "[red]sum,", "count"], ["gone", "down", "a2a", "0"]]
    assert re.search(r"Last error of gone, .* ago: Agent 'gone' could not be reached\.", done.out)
    listed = (await cli("agents", "--url", gateway.url, "--json")).json["agents"]
    assert listed[0] == (await gateway.call("agent.list"))["agents"][0]


async def test_an_agent_is_degraded_only_while_a_replica_is_down(cli, worker, serve):
    gateway = await serve(agents={"one": {"url": [worker.url, f"http://127.0.0.1:{free_port()}"]}})
    assert (await cli("agents", "--url", gateway.url)).out.splitlines()[1].split()[:2] == ["one", "degraded"]
