from tests import fake_agent as fake
from tests.harness import free_port


async def test_it_lists_health_skills_and_the_last_error(cli, agent, serve):
    one = await agent(skills=["[red]sum", "count"])
    gateway = await serve(agents={"one": {"url": one.url}, "gone": {"url": f"http://127.0.0.1:{free_port()}"}})
    done = await cli("agents", "--url", gateway.url)
    rows = [line.split() for line in done.out.splitlines()]
    assert done.code == 0
    assert rows[1:3] == [["one", "up", "a2a", "1.0", "0", "[red]sum,", "count"], ["gone", "down", "a2a", "0"]]
    assert "Last error of gone: Agent 'gone' could not be reached." in done.out
    assert (await cli("agents", "--url", gateway.url, "--json")).json == await gateway.call("agent.list")


async def test_an_agent_whose_latest_call_failed_is_degraded(cli, served):
    one, gateway = await served(retry=1)
    one.queue(fake.http(503))
    await gateway.error("skill.execute", skill="echo")
    assert (await cli("agents", "--url", gateway.url)).out.splitlines()[1].split()[:2] == ["one", "degraded"]
