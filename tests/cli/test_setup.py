def tool(script):
    return {"type": "command", "command": ["cat"], "setup": [["sh", "-c", script]]}


async def test_a_setup_runs_ahead_of_time_and_then_not_again(cli, write_config, tmp_path):
    config = write_config(agents={"tool": tool(f"echo installing; echo once >> {tmp_path}/marks")})
    await cli("check", "--config", config)
    assert not (tmp_path / "marks").exists()
    first = await cli("setup", "--config", config)
    assert (first.code, first.out) == (0, "tool: set up\n")
    assert "installing" in first.err
    assert (await cli("setup", "tool", "--config", config, "--json")).json == {
        "agents": [{"name": "tool", "ran": False}]
    }
    assert (await cli("run", "tool", "hi", "--config", config)).out == "hi"
    assert (tmp_path / "marks").read_text() == "once\n"


async def test_a_failing_command_and_an_unknown_agent_exit_differently(cli, write_config):
    config = write_config(agents={"tool": tool("echo no compiler >&2; exit 7")})
    failed, unknown = await cli("setup", "--config", config), await cli("setup", "tol", "--config", config)
    assert (failed.code, unknown.code) == (1, 2)
    assert "no compiler" in failed.err
    assert "did you mean 'tool'?" in unknown.err


async def test_a_run_shows_why_its_setup_failed_and_points_to_no_server(cli, write_config):
    done = await cli("run", "tool", "--config", write_config(agents={"tool": tool("echo no compiler >&2; exit 7")}))
    assert done.code == 3
    assert "no compiler" in done.err
    assert "a2a-gateway runs" not in done.err
