import asyncio
import json
import os
import re

import pytest
from playwright.async_api import expect

from tests import fake_agent as fake
from tests.console.browser import ADMIN_KEY, CALLERS, MARKUP, WEB_KEY, button, sign_in, visit
from tests.harness import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_the_overview_charts_calls_errors_and_latency_and_leads_to_the_runs(gateway, echo, page):
    echo.queue(fake.fail())
    for _ in range(4):
        await gateway.execute()
    await visit(page, gateway, "")
    tiles = ["Calls4", "Errors125.0% of calls", re.compile(r"Median latency[\d.]+ m?s"), re.compile("95th.* m?s")]
    await expect(page.locator(".tiles > div")).to_have_text(tiles)
    await expect(page.locator(".columns").first.locator("a")).to_have_count(60)
    await page.get_by_label("Period").select_option("day")
    await expect(page.locator(".columns").first.locator("a")).to_have_count(48)
    await page.locator(".columns .bad").click()
    await expect(page.locator(".run-row .badge")).to_have_text(["failed"])


async def test_usage_is_grouped_and_budgets_show_what_is_left(serve, echo, page):
    callers = CALLERS | {"web": {"key": WEB_KEY, "budget": "1/day"}}
    gateway = await serve(agents={"echoer": {"url": echo.url, "price": {"call": 0.25}}}, callers=callers)
    await gateway.with_key(WEB_KEY).execute()
    await visit(page, gateway, "usage")
    await sign_in(page, ADMIN_KEY)
    await expect(page.locator(".figures td")).to_have_text(["web", "1", "unknown", "unknown", "0.25"])
    await expect(page.locator(".budgets tbody")).to_contain_text("0.25 of 1.00 per day0.75")
    for group, name in (("agent", "echoer"), ("skill", "echo")):
        await page.get_by_label("Group").select_option(group)
        await expect(page.locator(".figures td").first).to_have_text(name)


async def test_an_approver_reads_waiting_calls_and_decides_each(serve, echo, page):
    rules = {"all": {"approvers": ["ops"]}}
    gateway = await serve(agents={"echoer": {"url": echo.url}}, callers=CALLERS, approvals=rules)
    caller = gateway.with_key(WEB_KEY)
    runs = [await caller.call("skill.start", skill="echo", content=text) for text in ("Refund 17", MARKUP)]

    async def both_wait():
        return len((await gateway.with_key(ADMIN_KEY).call("approval.list"))["approvals"]) == 2

    await eventually(both_wait)
    await visit(page, gateway, "approvals")
    await sign_in(page, ADMIN_KEY)
    await expect(page.locator(".approval .prose")).to_have_text([MARKUP, "Refund 17"])
    await page.get_by_label("Reason").first.fill("No such order")
    await button(page, "Deny").first.dblclick(delay=200)
    await expect(page.get_by_text("You denied the call")).to_be_visible()
    await expect(page.locator(".approval .prose")).to_have_text(["Refund 17"])
    await button(page, "Approve").press("Enter")
    await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    await echo.until(lambda: echo.sends)
    assert [sent.text for sent in echo.sends] == ["Refund 17"]
    await visit(page, gateway, f"runs?run={runs[1]['runId']}")
    await expect(page.get_by_role("article")).to_contain_text(
        re.compile("rejected.*No such order.*waiting for approval")
    )


async def test_what_connect_gives_to_copy_reaches_the_gateway(serve, echo, session, page):
    gateway = await serve(agents={"echoer": {"url": echo.url}}, callers=CALLERS)
    await visit(page, gateway, "connect")
    await sign_in(page, WEB_KEY)

    async def copied(name):
        await button(page, f"Copy {name}").click()
        await expect(page.locator("figure", has=button(page, f"Copy {name}"))).to_contain_text("Copied.")
        return await page.evaluate("navigator.clipboard.readText()")

    for name in ("Chat request", "A2A request", "JSON-RPC request"):
        environment = {"PATH": os.environ["PATH"], "A2A_GATEWAY_KEY": WEB_KEY}
        await (await asyncio.create_subprocess_shell(await copied(name), env=environment)).wait()
    assert [sent.text for sent in echo.sends] == ["Hello"] * 3

    settings = (await copied("MCP settings")).replace("${A2A_GATEWAY_KEY}", WEB_KEY)
    server = json.loads(settings)["mcpServers"]["gateway"]
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    async with session.post(server["url"], json=ping, headers=server["headers"]) as response:
        assert "result" in await response.json()
    async with session.get(await copied("Agent card"), headers=server["headers"]) as response:
        assert (await response.json())["skills"][0]["id"] == "echo"
    await expect(page.locator("main")).not_to_contain_text(WEB_KEY)
