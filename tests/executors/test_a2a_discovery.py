import pytest
from yarl import URL

from gateway.executors.a2a.location import grpc_address
from tests import fake_agent as fake


@pytest.mark.parametrize(
    ("card_path", "entry"),
    [
        ("/a2a/agentCard/v1.0", {"url": "/a2a/agentCard/v1.0"}),
        ("/a2a/agentCard/v1.0", {"url": "", "card": "/a2a/agentCard/v1.0"}),
        ("/a2a/agentCard/v1.0", {"url": "/a2a", "card": "agentCard/v1.0"}),
        ("/a2a/v1/card", {"url": "/a2a"}),
        ("/a2a", {"url": "/a2a"}),
    ],
)
async def test_a_card_is_found_at_an_address_that_does_not_end_in_json(serve, agent, card_path, entry):
    worker = await agent(card_path=card_path, path="/a2a")
    gateway = await serve(agents={"a": entry | {"url": worker.url + entry["url"]}})
    assert (await gateway.execute())["text"] == "hello"


async def test_a_card_on_another_host_does_not_draw_the_calls_there(serve, agent):
    worker, catalogue = await agent(card_path=None), await agent(card_path="/cards/7")
    await (await serve(agents={"a": {"url": worker.url, "card": f"{catalogue.url}/cards/7"}})).execute()
    assert (len(worker.sends), catalogue.calls) == (1, [])


@pytest.mark.parametrize("other", ["/a2a/a", "/a2a", "/", "/a2a/bb"])
async def test_the_root_card_of_another_agent_takes_no_calls(serve, agent, other):
    worker = await agent(path=other)
    gateway = await serve(agents={"b": {"url": f"{worker.url}/a2a/b", "retry": 1}})
    error = await gateway.error("skill.execute", path="/agents/b/")
    assert (error.ran, worker.calls) == ("no", [])
    assert "describes an agent at another path" in error.message


async def test_with_listed_skills_the_typed_path_is_called_in_the_servers_version(serve, agent):
    worker = await agent(path="/a2a/a", version="0.3", skills=["of-a"])
    worker.path = "/a2a/b"
    gateway = await serve(agents={"b": {"url": f"{worker.url}/a2a/b", "skills": ["echo"]}})
    assert (await gateway.execute())["text"] == "hello"
    assert [call.path for call in worker.calls] == ["/a2a/b"]


async def test_a_binding_that_the_card_does_not_offer_is_reported(serve, worker):
    gateway = await serve(agents={"a": {"url": worker.url, "binding": "HTTP+JSON", "retry": 1}})
    assert "offers no http+json interface" in (await gateway.error("skill.execute", path="/agents/a/")).message


async def test_an_error_at_a_guessed_address_does_not_hide_that_there_is_no_card(serve, agent):
    worker = await agent(card_path="/")
    worker.always(fake.http(500), on="card")
    gateway = await serve(agents={"a": {"url": worker.url, "endpoint": "/", "skills": ["echo"]}})
    assert (await gateway.execute())["text"] == "hello"


@pytest.mark.parametrize(
    ("url", "given", "trusted", "address"),
    [
        ("http://agent:8000/x", "0.0.0.0:50051", False, "http://agent:50051"),
        ("https://agent", "http://other.example:50051", False, "https://agent:50051"),
        ("https://agent:8443", "dns:///agent", False, "https://agent"),
        ("http://agent:50051", "", False, "http://agent:50051"),
        ("http://agent:8000", "[bad", False, "http://agent:8000"),
        ("https://agent", "grpc.agent:9", True, "https://grpc.agent:9"),
        ("https://agent", "http://[::1]:9", True, "http://[::1]:9"),
    ],
)
def test_a_card_gives_only_the_grpc_port(url, given, trusted, address):
    assert grpc_address(URL(url), given, trusted) == URL(address)
