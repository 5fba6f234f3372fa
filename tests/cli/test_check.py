from tests.harness import free_port


async def test_it_prints_the_routes_with_shadowed_agents(cli, agent, write_config, tmp_path):
    low, high = await agent(skills=["sum", "count"], version="0.3"), await agent(skills=["sum"])
    agents = {"low": {"url": low.url}, "high": {"url": high.url, "priority": 5}}
    config = write_config(agents=agents, gateway={"default": "low", "store": "own.db", "audit": "audit.log"})
    done = await cli("check", "--config", config)
    rows = [line.split() for line in done.out.splitlines()]
    assert (done.code, done.err) == (0, "")
    assert ["low", "up", "a2a", "0.3", "0", low.url, "sum,", "count"] in rows
    assert rows[-3:] == [["count", "low"], ["sum", "high", "low"], ["(any", "other)", "low"]]
    report = (await cli("check", "--json", env={"A2A_GATEWAY_CONFIG": str(config)})).json
    assert report["routes"][1] == {"skill": "sum", "agent": "high", "shadowed": ["low"]}
    assert list(tmp_path.iterdir()) == [config]
    assert low.calls == high.calls == []


async def test_an_unreachable_replica_exits_with_3_and_shows_no_secret(cli, agent, write_config, tmp_path):
    dead = f"127.0.0.1:{free_port()}"
    config = write_config(agents={"one": {"url": [(await agent()).url, f"http://me:s3cret@{dead}/s3cret?k=s3cret"]}})
    done = await cli("check", "--config", config, "--json")
    assert done.code == 3
    assert [replica["state"] for replica in done.json["agents"][0]["replicas"]] == ["up", "down"]
    assert done.err.startswith(f"http://{dead}: Agent 'one' could not be reached.")
    assert "s3cret" not in done.out + done.err
    assert (await cli("check", "--config", config, "--offline")).code == 0
    assert list(tmp_path.iterdir()) == [config]


async def test_a_bad_file_exits_with_2_and_lists_every_mistake(cli, write_config):
    config = write_config(gateway={"listen": "x"}, agents={"one": {"url": "http://127.0.0.1:1", "priorty": 1}})
    done = await cli("check", "--config", config, "--json")
    assert (done.code, len(done.err.splitlines())) == (2, 2)
    assert done.json["error"]["problems"] == done.err.splitlines()
