import asyncio
import json
import os
import re
import statistics

import pytest
from aiohttp import web
from playwright.async_api import expect

from gateway.server.app import create_app
from tests import fake_agent as fake
from tests.harness import eventually
from tests.server.browser import chromium

expect.set_options(timeout=15_000)
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'
ADMIN_KEY, WEB_KEY = "admin-key-0123456789abcdef", "web-key-0123456789abcdef"
CALLERS = {"ops": {"key": ADMIN_KEY, "admin": True}, "web": {"key": WEB_KEY, "skills": ["echo"]}}


@pytest.fixture
async def page():
    async with chromium() as context:
        yield await context.new_page()


@pytest.fixture
async def echo(agent):
    return await agent()


@pytest.fixture
async def gateway(serve, echo):
    return await serve(agents={"echoer": {"url": echo.url}})


async def visit(page, gateway, view=""):
    await page.goto(f"{gateway.url}/console#{view}")


async def sign_in(page, key):
    await page.get_by_label("Key").fill(key)
    await page.keyboard.press("Enter")


async def send(page, text):
    await page.get_by_label("Text", exact=True).fill(text)
    await page.get_by_role("button", name="Send").click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@pytest.mark.parametrize("path", ["/console", "/console/", "/console/main.js"])
async def test_files_come_with_no_redirect_and_under_a_strict_policy(gateway, path):
    async with gateway.get(path) as response:
        assert (response.status, response.history) == (200, ())
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize("name", ["missing.js", "..%2F__init__.py", "index.html"])
async def test_no_other_file_is_served(gateway, name):
    async with gateway.get(f"/console/{name}") as response:
        assert response.status == 404


async def test_it_works_behind_a_path_prefix_with_and_without_the_final_slash(gateway, aiohttp_server, page):
    outer = web.Application()
    outer.add_subapp("/team/a", create_app(gateway.runtime))
    server = await aiohttp_server(outer)
    for path in ("/team/a/console", "/team/a/console/"):
        await page.goto(str(server.make_url(path)))
        await expect(page.locator("tbody tr")).to_contain_text("echoer")
        assert page.url.endswith(path)


async def test_agents_show_health_protocol_latency_and_the_last_error_as_they_change(serve, agent, page):
    old, flaky = await agent(version="0.3"), await agent(skills=["other"])
    gateway = await serve(agents={"old": {"url": old.url}, "flaky": {"url": flaky.url, "retry": {"attempts": 1}}})
    await gateway.execute()
    await visit(page, gateway)
    rows = page.locator("tbody tr")
    await expect(rows.first).to_contain_text(re.compile(r"old.*healthy.*A2A 0\.3.*\d ms"))

    flaky.always(fake.http(503))
    await gateway.error("skill.execute", skill="other")
    await expect(rows.last).to_contain_text(re.compile(r"flaky.*healthy.*503.*\d\d:\d\d"))
    await flaky.stop()
    await gateway.error("skill.execute", skill="other")
    await expect(rows.first).to_contain_text(re.compile(r"flaky.*down"))


async def test_a_chained_gateway_shows_what_lies_behind_it(serve, gateway, page):
    middle = await serve(agents={"inner": {"url": gateway.url}})
    await middle.call("skill.list")
    await visit(page, await serve(agents={"middle": {"url": middle.url}}))
    await page.get_by_text("1 skill behind it").click()
    behind = page.locator("details li")
    await expect(behind).to_be_visible()
    await expect(behind).to_have_text(f"Through gateway {middle.runtime.id} → {gateway.runtime.id}echo")


async def test_skills_list_candidates_in_the_order_in_which_they_would_be_tried(serve, agent, echo, page):
    best = await agent()
    gateway = await serve(
        agents={"low": {"url": echo.url}, "high": {"url": best.url, "priority": 5, "retry": {"attempts": 1}}}
    )
    await visit(page, gateway, "skills")
    names = page.locator(".candidates a")
    await expect(names).to_have_text(["high", "low"])

    await best.stop()
    for _ in range(5):
        await gateway.execute()
    await expect(names).to_have_text(["low", "high"])


async def test_a_long_list_is_paged_and_searched(serve, echo, page):
    skills = [f"skill-{number:03}" for number in range(120)]
    await visit(page, await serve(agents={"many": {"url": echo.url, "skills": skills}}), "skills")
    names = page.locator("tbody strong")
    await expect(names).to_have_text(skills[:50])
    await button(page, "Next").click()
    await expect(names).to_have_text(skills[50:100])
    await page.keyboard.press("/")
    await page.keyboard.type("ILL-11")
    await expect(names).to_have_text(skills[110:])
    await page.keyboard.type("x")
    await expect(page.get_by_text("No skills match")).to_be_visible()


async def test_a_fleet_of_a_thousand_agents_is_shown(spawn, echo, page):
    """With `-s` this prints the manual's figures."""
    agents = {
        f"agent-{n}": {"url": echo.url, "description": "Does a job " * 8, "skills": [f"job-{n}-{m}" for m in range(10)]}
        for n in range(1000)
    }
    gateway = await spawn(agents=agents)
    await eventually(lambda: len(echo.card_fetches) >= 1000, 60)
    await page.add_init_script("""
        window.drawn = new Promise((resolve) => {
          (function check() {
            if (document.querySelector("tbody")) resolve(performance.now());
            else requestAnimationFrame(check);
          })();
        });
    """)
    for view, total in (("agents", "1,000"), ("skills", "10,000")):
        times = []
        for _ in range(5):
            await page.goto("about:blank")
            await visit(page, gateway, view)
            times.append(await page.evaluate("drawn"))
        await expect(page.locator(".pager")).to_contain_text(f"of {total}")
        await page.get_by_role("searchbox").fill("job-999-9")
        await expect(page.locator("tbody tr")).to_have_text([re.compile("agent-999")])
        print(f"{total} {view}: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms")


async def test_runs_appear_live_and_are_filtered(gateway, echo, page):
    await visit(page, gateway, "runs")
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    await gateway.execute(correlationId="flow-1")
    rows = page.locator(".run-row")
    await rows.first.focus()
    echo.queue(fake.fail())
    await gateway.execute()
    await gateway.error("skill.execute", skill="unknown")
    await expect(rows).to_have_count(3)
    await expect(rows.last).to_be_focused()

    await page.get_by_label("State").select_option("failed")
    await expect(rows.locator("strong")).to_have_text(["unknown", "echo"])
    await page.get_by_label("Skill").fill("echo")
    await expect(rows.locator("strong")).to_have_text(["echo"])
    await page.get_by_label("Correlation id").fill("flow-1")
    await page.get_by_role("link", name="Clear the filters").click()
    await expect(rows).to_have_count(3)
    await page.get_by_label("Correlation id").fill("flow-1")
    await expect(rows.locator(".badge")).to_have_text(["completed"])


async def test_older_runs_are_a_page_away(gateway, page):
    await gateway.error("skill.execute", skill="oldest")
    for _ in range(50):
        await gateway.execute()
    await visit(page, gateway, "runs")
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator(".run-row strong")).to_have_text(["oldest"])


async def test_a_run_tells_why_it_went_there_and_where_its_time_went(serve, agent, echo, page):
    first = await agent()
    first.always(fake.http(401))
    echo.queue(fake.sleep(0.2), fake.http(503, {"Retry-After": "1"}))
    gateway = await serve(agents={"first": {"url": first.url, "priority": 1}, "second": {"url": echo.url}})
    await gateway.execute()
    await visit(page, gateway, "runs")
    await page.locator(".run-row").press("Enter")
    run = page.get_by_role("article")
    await expect(run).to_contain_text(re.compile("first was the first choice.*failed over to second"))
    await expect(run).to_contain_text(re.compile(r"It took .*\d m?s waiting to retry"))
    spans = ["Attempt 1: first", "Attempt 2: second.*failover", "Wait", "Attempt 3: second.*retry.*completed"]
    await expect(run.locator(".timeline li")).to_have_text([re.compile(span) for span in spans])
    wait, last = [await run.locator(".bar").nth(index).bounding_box() for index in (2, 3)]
    assert last["x"] == pytest.approx(wait["x"] + wait["width"], abs=20)

    await page.keyboard.press("Escape")
    await expect(run).to_be_hidden()
    await expect(page.locator(".run-row")).to_be_focused()


async def test_a_run_names_the_agent_that_was_passed_over(serve, agent, echo, page):
    first = await agent()
    gateway = await serve(agents={"first": {"url": first.url, "priority": 1}, "second": {"url": echo.url}})
    await gateway.call("skill.list")
    await first.stop()
    results = [await gateway.execute() for _ in range(6)]
    await visit(page, gateway, f"runs?run={results[-1]['runId']}")
    await expect(page.get_by_role("article")).to_contain_text("But first was down, so the call went to second.")


async def test_a_run_shows_its_time_in_the_queue(serve, echo, page):
    gateway = await serve(agents={"echoer": {"url": echo.url, "max_concurrency": 1}})
    echo.queue(fake.sleep(0.5))
    await gateway.call("skill.start", skill="echo")
    await echo.until(lambda: echo.sends)
    run = await gateway.execute()
    await visit(page, gateway, f"runs?run={run['runId']}")
    await expect(page.locator(".timeline li")).to_contain_text(["Queued", "Attempt 1"])
    await expect(page.locator(".reasons")).to_contain_text("queued for a free slot")


async def test_a_step_links_to_its_own_run_and_back(serve, echo, page):
    steps = [{"id": "draft", "skill": "echo"}, {"id": "polish", "skill": "echo"}]
    gateway = await serve(agents={"echoer": {"url": echo.url}, "flow": {"type": "workflow", "steps": steps}})
    result = await gateway.execute("flow")
    await visit(page, gateway, f"runs?run={result['runId']}")
    run = page.get_by_role("article")
    await expect(run.locator(".step")).to_have_text(["Step draft", "Step polish"])
    await run.get_by_role("link", name="polish").click()
    await expect(run.locator(".timeline li")).to_contain_text(["Attempt 1: echoer"])
    await expect(page.locator(".run-row")).to_have_count(3)
    await run.get_by_role("link", name=result["runId"]).click()
    await expect(run.get_by_role("heading", level=2)).to_have_text("flow")


async def test_a_step_that_is_under_way_links_to_its_own_run(serve, echo, page):
    echo.queue(fake.ack(), fake.hang())
    flow = {"type": "workflow", "steps": [{"id": "draft", "skill": "echo"}]}
    gateway = await serve(agents={"echoer": {"url": echo.url}, "flow": flow})
    await visit(page, gateway, f"runs?run={(await gateway.call('skill.start', skill='flow'))['runId']}")
    await page.get_by_role("link", name="draft").click()
    await expect(page.locator(".timeline li")).to_contain_text(["Attempt 1: echoer"])


async def test_an_open_run_is_followed_and_can_be_canceled(gateway, echo, page):
    echo.queue(fake.ack(), fake.hang())
    started = await gateway.call("skill.start", skill="echo")
    await visit(page, gateway, f"runs?run={started['runId']}")
    await expect(page.locator(".timeline .badge")).to_have_text("working")
    await button(page, "Cancel run").click()
    await expect(page.locator(".run header .badge")).to_have_text("canceled")
    await echo.until(lambda: echo.cancels)


async def test_try_it_streams_and_goes_on_while_another_view_is_open(gateway, echo, page):
    gate = asyncio.Event()
    more = fake.artifact(" second", id="text", append=True)
    echo.queue(fake.progress("Thinking"), fake.artifact("first", id="text", last=False), fake.wait(gate), more)
    await visit(page, gateway, "skills")
    await page.get_by_role("table").get_by_role("link", name="Try it").click()
    await expect(page.get_by_text("The call goes to echoer")).to_be_visible()
    await send(page, "hello")
    await expect(page.locator(".received")).to_contain_text(re.compile("working.*Thinking.*first"))

    await page.get_by_role("link", name="Open its timeline").click()
    await expect(page.locator(".run header .badge")).to_have_text("working")
    gate.set()
    await page.go_back()
    await expect(page.locator(".received .badge")).to_have_text("completed")
    await expect(page.locator(".received pre")).to_have_text(["first second"])


async def test_try_it_answers_a_question_in_the_same_task(gateway, echo, page):
    echo.queue(fake.ask("Which unit?"))
    await visit(page, gateway, "try?skill=echo")
    await page.get_by_label("Text", exact=True).fill("5 km")
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_label("Your answer")).to_be_focused()
    await page.keyboard.type("miles\n")
    await expect(page.locator(".received pre")).to_have_text(["Which unit?", "miles"])
    assert len(echo.tasks) == 1


@pytest.mark.parametrize("state", ["working", "input-required"])
async def test_try_it_cancels_the_task_at_the_agent(gateway, echo, page, state):
    echo.queue(fake.status(state, "Wait"), fake.hang())
    await visit(page, gateway, "try?skill=echo")
    await send(page, "hello")
    await expect(page.locator(".received")).to_contain_text("Wait")
    await button(page, "Cancel").click()
    await expect(page.locator(".received .badge")).to_have_text("canceled")
    await expect(button(page, "Cancel")).to_be_hidden()
    await echo.until(lambda: echo.cancels)


async def test_a_payload_is_checked_and_its_numbers_arrive_as_typed(gateway, echo, page):
    await visit(page, gateway, "try?skill=echo")
    for wrong in ("[1]", '{"a": }'):
        await page.get_by_label("Payload").fill(wrong)
        await send(page, "")
        await expect(page.get_by_role("alert")).to_contain_text("not a JSON object")
    payload = '{"id": 123456789012345678901234567890, "ratio": 3.0}'
    await page.get_by_label("Payload").fill(payload)
    await send(page, "")
    await expect(page.locator(".received pre")).to_contain_text("123456789012345678901234567890")
    assert [json.dumps(sent.message["parts"][0]["data"]) for sent in echo.sends] == [payload]


async def test_the_copied_command_makes_the_same_call_and_holds_no_key(serve, echo, page):
    await visit(page, await serve(agents={"echoer": {"url": echo.url}}, callers=CALLERS), "try?skill=echo")
    await sign_in(page, WEB_KEY)
    text = 'it\'s $(echo no) `echo no` \\ "x" !!\nété \x1b\x9b'
    await page.get_by_label("Text", exact=True).fill(text)
    await button(page, "Copy as curl").click()
    await expect(page.get_by_text("Copied.")).to_be_visible()
    command = await page.evaluate("navigator.clipboard.readText()")
    assert WEB_KEY not in command and command.replace("\n", "").isprintable()

    environment = {"PATH": os.environ["PATH"], "A2A_GATEWAY_KEY": WEB_KEY}
    shell = await asyncio.create_subprocess_shell(command, env=environment)
    assert await shell.wait() == 0
    assert [sent.text for sent in echo.sends] == [text]


async def test_the_key_is_asked_for_and_kept_only_for_the_tab(serve, echo, page):
    gateway = await serve(agents={"echoer": {"url": echo.url}}, callers=CALLERS)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await visit(page, gateway)
    await sign_in(page, "wrong")
    await expect(page.get_by_role("alert")).to_contain_text("does not accept that key")
    await sign_in(page, ADMIN_KEY)
    await expect(page.locator("tbody tr")).to_contain_text(echo.url)
    assert ADMIN_KEY not in json.dumps([urls, page.url, await page.context.storage_state()])

    other_tab = await page.context.new_page()
    await visit(other_tab, gateway)
    await expect(other_tab.get_by_label("Key")).to_be_visible()
    await button(page, "Forget key").click()
    await expect(page.get_by_label("Key")).to_be_visible()


async def test_a_key_shows_only_what_its_caller_may_see(serve, agent, echo, page):
    hidden = await agent(skills=["payroll"])
    gateway = await serve(agents={"echoer": {"url": echo.url}, "hidden": {"url": hidden.url}}, callers=CALLERS)
    run = await gateway.with_key(ADMIN_KEY).execute()
    await visit(page, gateway)
    await sign_in(page, WEB_KEY)
    await expect(page.locator("tbody strong")).to_have_text(["echoer"])
    await expect(page.locator("main")).not_to_contain_text("127.0.0.1")
    await visit(page, gateway, f"runs?run={run['runId']}")
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    await expect(page.get_by_role("alert")).to_contain_text("Run not found")


async def test_text_from_agents_and_callers_stays_text(serve, agent, page):
    marked = await agent(name=MARKUP, skills=[MARKUP])
    marked.always(fake.progress(MARKUP), fake.fail(MARKUP))
    gateway = await serve(agents={"marked": {"url": marked.url}})
    run = await gateway.execute(MARKUP, correlationId=MARKUP, record=True)
    for view in ("agents", "skills", f"runs?run={run['runId']}"):
        await visit(page, gateway, view)
        await expect(page.locator("h1")).to_have_text(view.partition("?")[0].title())
        await expect(page.locator("main")).to_contain_text(MARKUP)
        await expect(page.locator("main :is(img, b)")).to_have_count(0)
    await visit(page, gateway, "try")
    await page.get_by_label("Skill").fill(MARKUP)
    await send(page, MARKUP)
    await expect(page.locator(".turn :is(pre, .log li, .problem)")).to_have_text([MARKUP] * 3)


async def test_empty_and_error_states_say_what_to_do(serve, page):
    gateway = await serve("[gateway]")
    await visit(page, gateway)
    await expect(page.get_by_text("a2a-gateway add URL")).to_be_visible()
    await page.context.set_offline(True)
    await expect(page.get_by_role("alert")).to_contain_text("Check that it is running")
    await page.context.set_offline(False)
    await page.route(f"{gateway.url}/", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    await expect(page.get_by_role("alert")).to_contain_text("HTTP 502")
    await page.unroute_all()
    await expect(page.get_by_role("alert")).to_be_hidden()
    await page.get_by_role("link", name="Try it").click()
    await page.get_by_label("Skill").fill("missing")
    await send(page, "hello")
    await expect(page.get_by_role("alert")).to_contain_text("No agent has the skill 'missing'")


async def test_no_view_scrolls_sideways_on_a_narrow_screen(serve, echo, page):
    long = "x" * 120
    gateway = await serve(agents={"a" * 60: {"url": echo.url, "skills": [long], "description": long}})
    run = await gateway.execute(long, long, record=True)
    await page.set_viewport_size({"width": 320, "height": 640})
    views = {"agents": ".agents", "skills": ".skills", "runs": ".run-row", f"runs?run={run['runId']}": ".timeline"}
    for view, drawn in (views | {f"try?skill={long}": ".call .route:not(:empty)"}).items():
        await visit(page, gateway, view)
        await expect(page.locator(drawn)).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 320, view


async def test_the_theme_follows_the_system_until_one_is_chosen(gateway, page):
    async def is_dark():
        colour = await page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    await visit(page, gateway)
    assert not await is_dark()
    await page.emulate_media(color_scheme="dark")
    await eventually(is_dark)
    await button(page, "Light theme").click()
    await page.reload()
    assert not await is_dark()
