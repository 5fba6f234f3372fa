import shlex
import signal

import pytest

from tests import fake_agent as fake


async def test_it_runs_a_skill_with_no_server_in_the_mode_given(cli, agent, write_config):
    one = (await agent()).queue(fake.progress("thinking"), fake.complete("real"))
    config = write_config(agents={"one": {"url": one.url, "mock": "pretend"}})
    assert await cli("run", "echo", "-", "--config", config, stdin=b"hi") == (0, "real", "thinking\n")
    assert (await cli("run", "echo", "hi", "--config", config, "--mode", "simulate")).out == "pretend"
    assert [send.message["parts"] for send in one.sends] == [[{"text": "hi"}]]
    unrouted = await cli("run", "ecko", "--config", config, "--json")
    assert (unrouted.code, unrouted.json["error"]["code"]) == (3, -31001)


async def test_a_later_command_answers_its_question(cli, agent, write_config):
    one = (await agent()).queue(fake.ask())
    asked = await cli("run", "echo", "hi", "--config", write_config(agents={"one": {"url": one.url}}))
    answered = await cli(*shlex.split(asked.err.splitlines()[-1])[1:])
    assert (asked.code, answered.code, answered.out, len(one.tasks)) == (5, 0, "YOUR ANSWER", 1)


async def test_what_a_function_prints_stays_out_of_the_result(cli, write_config, tmp_path):
    (tmp_path / "noisy.py").write_text("print('loading')\ndef work(request):\n    print('busy')\n    return 'done'\n")
    config = write_config(agents={"work": {"type": "function", "call": "noisy:work"}})
    assert await cli("run", "work", "--config", config) == (0, "done", "loading\nbusy\n")
    assert (await cli("check", "--config", config, "--json")).json["routes"][0]["skill"] == "work"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_cancels_the_task_at_the_agent(cli, agent, write_config, number):
    one = (await agent()).queue(fake.progress("working"), fake.hang())
    process = await cli.start("run", "echo", "hi", "--config", write_config(agents={"one": {"url": one.url}}))
    await process.stderr.readline()
    process.send_signal(number)
    assert (await cli.finish(process)).code == 130
    assert len(one.cancels) == 1
