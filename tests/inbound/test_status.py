import time

CALLERS = {
    "ops": {"key": "ops", "admin": True},
    "web": {"key": "web", "skills": ["echo"], "register": ["team.*"]},
}


async def test_a_caller_is_told_its_name_and_what_it_may_do(serve, gateway):
    assert (await gateway.call("caller.get")).items() >= {"name": None, "admin": True}.items()
    web = (await serve(callers=CALLERS)).with_key("web")
    limits = {"name": "web", "admin": False, "skills": ["echo"], "register": ["team.*"]}
    told = await web.call("caller.get")
    assert {name: told[name] for name in limits} == limits
    assert (await web.error("traffic.report")).reason == "FORBIDDEN"


async def test_runs_are_listed_by_caller_and_time_but_never_anothers(serve, worker):
    gateway = await serve(agents={"worker": {"url": worker.url}}, callers=CALLERS)
    ops, web = gateway.with_key("ops"), gateway.with_key("web")
    early, between, late = (await ops.execute())["runId"], time.time(), (await web.execute())["runId"]

    async def listed(client, **filters):
        return [run["runId"] for run in (await client.call("run.list", **filters))["runs"]]

    assert await listed(ops, caller="web") == await listed(ops, since=between) == [late]
    assert await listed(ops, until=between) == [early]
    assert (await listed(web, caller="ops"), await listed(web, caller="web")) == ([], [late])
