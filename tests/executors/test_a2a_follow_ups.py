import pytest

from tests import fake_agent as fake
from tests.harness import eventually, message

NOW = {"returnImmediately": True}


@pytest.fixture
async def gateway(serve, worker):
    return await serve(agents={"worker": {"url": worker.url, "retry": 2}})


async def test_the_result_has_what_the_task_made_before_it_asked(gateway, worker):
    worker.queue(fake.artifact("one, ", id="x"), fake.ask())
    worker.queue(fake.no_task_event(), fake.artifact("two", id="x", append=True))
    events = await gateway.stream("skill.stream", taskId=(await gateway.execute())["taskId"])
    assert [event["text"] for event in events[1:]] == ["two", "one, two"]


@pytest.mark.parametrize("steps", [[fake.work(), fake.hang()], [fake.work(), fake.reset(), fake.hang()]])
async def test_a_deadline_cancels_the_task_even_if_the_agent_has_said_nothing(gateway, worker, steps, slow_clock):
    worker.queue(fake.ask()).queue(*steps)
    task_id = (await gateway.execute())["taskId"]
    slow_clock.until(lambda: len(worker.executions) == 2)
    await gateway.error("skill.execute", taskId=task_id, timeout=0.3)
    await worker.until(lambda: worker.cancels == [task_id])


async def test_a_message_that_never_arrived_is_not_answered_with_the_tasks_own_result(gateway, worker):
    worker.queue(fake.ack(), lambda turn: worker.until(lambda: worker.sends[1:]), fake.sleep(0.3)).queue(fake.http(502))
    task = (await gateway.call("SendMessage", message=message(), configuration=NOW))["task"]
    assert (await gateway.error("skill.execute", taskId=task["id"], content="stop")).reason == "OUTCOME_UNKNOWN"


async def test_an_agent_that_is_slow_to_take_up_the_answer_is_waited_for(gateway, worker):
    async def show_the_old_task(turn):
        await turn.tell({"task": worker.tasks[turn.call.message["taskId"]]})
        await turn.end()

    worker.queue(fake.ask()).queue(show_the_old_task, fake.sleep(1.6), fake.artifact("done"))
    assert (await gateway.execute(taskId=(await gateway.execute())["taskId"]))["text"] == "done"


async def test_an_answer_that_came_to_nothing_leaves_the_question_on_record(gateway, worker):
    worker.queue(fake.ask()).queue(fake.http(503, {"Retry-After": "1.4"}), times=2)
    worker.queue(fake.repeat_question(), fake.sleep(0.1))
    task_id = (await gateway.execute())["taskId"]
    assert (await gateway.call("SendMessage", message=message(taskId=task_id), configuration=NOW))["task"][
        "id"
    ] == task_id
    await eventually(lambda: not gateway.runtime.active.by_id)
    assert (await gateway.execute(taskId=task_id))["state"] == "completed"


async def test_one_agents_address_does_not_continue_anothers_task(gateway, worker):
    worker.queue(fake.ask())
    task_id = (await gateway.execute())["taskId"]
    assert (await gateway.error("skill.execute", taskId=task_id, path="/agents/other/")).reason == "TASK_NOT_FOUND"


async def test_a_streamed_answer_is_kept_when_the_earlier_turns_cannot_be_fetched(gateway, worker):
    worker.queue(fake.ask()).queue(fake.no_task_event(), fake.artifact("booked"))
    asked = await gateway.execute()
    worker.always(fake.rpc_error(-32001, "Task not found"), on="GetTask")
    assert (await gateway.execute(taskId=asked["taskId"]))["text"] == "booked"


async def test_an_answer_that_ends_the_task_at_once_shows_its_earlier_artifacts(gateway, worker):
    worker.queue(fake.artifact("one"), fake.ask()).queue(fake.no_task_event(), fake.complete())
    answer = message(taskId=(await gateway.execute())["taskId"])
    task = (await gateway.call("SendMessage", message=answer, configuration=NOW))["task"]
    assert (task["status"]["state"], len(task["artifacts"])) == ("TASK_STATE_COMPLETED", 1)
