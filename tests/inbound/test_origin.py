import aiohttp
import pytest

from gateway.config.load import ConfigError, load_settings

APP = "https://app.example"


async def status_for(gateway, headers):
    async with gateway.post("skill.execute", skill="echo", headers=headers) as response:
        return response.status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "other.example:8080", "Origin": "http://other.example:8080"}, 403),
        ({"Forwarded": "for=192.0.2.1"}, 403),
        ({"Via": "1.1 proxy"}, 403),
        ({"x-forwarded-for": "192.0.2.1"}, 403),
        ({"X-Forwarded-Proto": "https"}, 403),
        ({"X-Real-IP": "192.0.2.1"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
    ],
)
async def test_a_gateway_with_no_callers_serves_only_this_machine(gateway, worker, headers, status):
    assert (await status_for(gateway, headers), len(worker.sends)) == (status, status == 200)


async def test_an_anonymous_gateway_may_stand_behind_a_proxy(serve, worker):
    settings = {"public_url": "https://agents.example/", "anonymous": True}
    gateway = await serve(gateway=settings, agents={"w": {"url": worker.url}})
    assert await status_for(gateway, {"X-Forwarded-For": "192.0.2.1", "Origin": "https://agents.example"}) == 200
    assert await status_for(gateway, {"Origin": "https://other.example"}) == 403


@pytest.mark.parametrize(("key", "value"), [("public_url", "https://agents.example"), ("cors_origins", "*")])
def test_a_setting_that_publishes_a_gateway_needs_callers_or_anonymous(write_config, key, value):
    with pytest.raises(ConfigError, match=f"gateway.{key}: .*anonymous = true"):
        load_settings(write_config(gateway={key: value}))
    load_settings(write_config(gateway={key: value, "anonymous": True}))
    load_settings(write_config(gateway={key: value}, callers={"ann": {"key": "k"}}))


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/page", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_refused(write_config, origin):
    with pytest.raises(ConfigError, match="cors_origins"):
        load_settings(write_config(gateway={"cors_origins": [origin]}))


async def test_a_listed_page_may_call_and_read_answers_streams_and_refusals(serve, worker):
    settings = {"cors_origins": ["https://App.example:443/"]}
    gateway = await serve(gateway=settings, agents={"w": {"url": worker.url}}, callers={"ann": {"key": "k"}})
    asking = {"Origin": APP, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with gateway.session.options(gateway.url, headers=asking) as response:
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (204, APP)
        assert response.headers["Access-Control-Allow-Headers"] == "authorization"
    ann = gateway.with_key("k")
    for client, method, status in ((ann, "skill.execute", 200), (ann, "skill.stream", 200), (gateway, "run.list", 401)):
        async with client.post(method, skill="echo", headers={"Origin": APP}) as response:
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, APP)
    async with gateway.session.options(gateway.url, headers=asking | {"Origin": "https://other.example"}) as response:
        assert "Access-Control-Allow-Origin" not in response.headers


async def test_a_listed_page_may_call_a_gateway_with_no_callers(serve, worker):
    gateway = await serve(gateway={"cors_origins": APP}, agents={"w": {"url": worker.url}})
    assert await status_for(gateway, {"Origin": APP}) == 200
    assert await status_for(gateway, {"Origin": "https://other.example"}) == 403


async def test_an_open_gateway_refuses_the_http_version_of_a_proxy_that_adds_no_header(gateway):
    async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as gateway.session:
        assert await status_for(gateway, {}) == 403
