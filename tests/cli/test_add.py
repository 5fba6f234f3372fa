import tomllib

import pytest

from gateway.config.load import load_settings
from tests.harness import free_port


async def test_it_creates_the_file_and_shows_the_skills(cli, agent, serve, tmp_path):
    one = await agent(name="Billing Agent", skills=["refund"])
    done = await cli("add", one.url, "--priority", "-3")
    assert done.code == 0
    assert "refund  Does refund" in done.out
    text = (tmp_path / "agents.toml").read_text()
    assert tomllib.loads(text) == {"agents": {"billing-agent": {"url": one.url, "priority": -3}}}
    assert (await (await serve(text)).execute("refund"))["agent"] == "billing-agent"
    assert not list(tmp_path.glob("agents.db*"))


async def test_a_variable_is_sent_expanded_and_written_as_typed(cli, agent, write_config):
    one = await agent(require={"Authorization": "Bearer s3cret", "X-Team": "a"}, private_card=True)
    config = write_config(defaults={"headers": {"X-Team": "a"}}, agents={"other": {"url": "${NOT_SET_HERE}"}})
    arguments = ("add", one.url, "--config", config, "--name", "my.one", "-H", "Authorization: Bearer ${TOKEN}")
    unset = await cli(*arguments)
    assert (unset.code, unset.err) == (2, "headers.Authorization: the environment variable TOKEN is not set\n")
    done = await cli(*arguments, "--json", env={"TOKEN": "s3cret"})
    assert (done.code, done.json["name"], done.err) == (0, "my.one", "")
    assert tomllib.loads(config.read_text())["agents"]["my.one"]["headers"] == {"Authorization": "Bearer ${TOKEN}"}
    assert "s3cret" not in done.out + config.read_text()


@pytest.mark.parametrize("name", ['${HOME}"]\n[callers.x]\nkey = "k" # \x1b[5m', "...", "é" * 500])
async def test_a_cards_text_is_never_syntax(cli, agent, tmp_path, name):
    one = await agent(name=name, skills=[{"id": "[red]x", "name": "x", "description": "${HOME} \x1b[5m", "tags": []}])
    done = await cli("add", one.url)
    config = tmp_path / "agents.toml"
    assert list(tomllib.loads(config.read_text())) == ["agents"]
    assert "$" not in config.read_text()
    assert len(load_settings(config).agents) == 1
    assert r"[red]x  ${HOME} \x1b[5m" in done.out


async def test_a_refusal_leaves_the_file_as_it_was(cli, agent, write_config):
    one, namesake, locked = await agent(), await agent(), await agent(require={"X-Key": "k"}, private_card=True)
    config = write_config(agents={"fake": {"url": one.url}})
    before = config.read_bytes()
    for arguments, code, expected in [
        ([f"{one.url}/.well-known/agent-card.json", "--name", "again"], 2, "already there, as the agent 'fake'"),
        ([namesake.url], 2, "Choose another with --name"),
        ([namesake.url, "--name", "a/b"], 2, "--name: a name is"),
        ([namesake.url, "--header", "s3cret"], 2, "--header: expected a name and a value"),
        (["s3cret"], 2, "url: expected an address"),
        ([locked.url], 3, "HTTP 401"),
        ([f"http://me:s3cret@127.0.0.1:{free_port()}/?key=s3cret"], 3, "could not be reached"),
    ]:
        done = await cli("add", *arguments, "--config", config)
        assert (done.code, len(done.err.splitlines()), config.read_bytes()) == (code, 1, before), done
        assert expected in done.err
        assert "s3cret" not in done.err
