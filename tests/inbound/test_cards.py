import json

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as v03
from a2a.types import a2a_pb2 as v1
from google.protobuf.json_format import ParseDict

from gateway.a2a.card import read_card

PATH = "/.well-known/agent-card.json"


@pytest.fixture
async def secured(serve, worker):
    return await serve(agents={"worker": {"url": worker.url}}, callers={"ann": {"key": "k"}})


async def card_of(gateway, headers=None):
    async with gateway.get(PATH, headers) as response:
        return await response.json()


@pytest.mark.parametrize("address", ["", "/agents/worker", "/skills/echo"])
async def test_each_card_names_only_the_gateway_and_can_be_cached(gateway, worker, address):
    async with gateway.get(f"{address}/.well-known/agent-card.json") as response:
        card = await response.json()
    assert {card["url"], *(each["url"] for each in card["supportedInterfaces"])} == {
        f"{gateway.url}{address}/",
        gateway.url + address,
    }
    assert [each["protocolBinding"] for each in card["supportedInterfaces"]] == ["JSONRPC"] * 2 + ["HTTP+JSON"] * 2
    assert [skill["id"] for skill in card["skills"]] == ["echo"]
    assert f":{worker.port}" not in json.dumps(card) and "max-age" in response.headers["Cache-Control"]
    again = {"If-None-Match": response.headers["ETag"]}
    async with gateway.get(f"{address}/.well-known/agent-card.json", again) as response:
        assert response.status == 304


async def test_cards_advertise_the_public_url(serve):
    gateway = await serve(gateway={"public_url": "https://agents.example.com/a2a/", "anonymous": True})
    async with gateway.get("/.well-known/agent-card.json") as response:
        assert (await response.json())["url"] == "https://agents.example.com/a2a/"
    async with gateway.get("/agents/nobody/.well-known/agent-card.json") as response:
        assert response.status == 404


async def test_a_card_is_unmodified_since_its_date_until_it_changes(serve):
    gateway = await serve(gateway={"description": "old"})
    async with gateway.get(PATH) as response:
        since = {"If-Modified-Since": response.headers["Last-Modified"]}
    async with gateway.get(PATH, since) as response:
        assert response.status == 304
    await gateway.reload("old", "new")
    assert (await card_of(gateway, since))["description"] == "new"


async def test_another_gateway_can_read_the_card(gateway):
    document = await card_of(gateway)
    card = read_card(document)
    assert (card.protocol, card.interfaces[0].url, card.streaming, list(card.skills)) == (
        "1.0",
        f"{gateway.url}/",
        True,
        ["echo"],
    )
    assert not [name for name in document if name.startswith("security")]


async def test_both_versions_see_two_alternative_schemes(secured):
    old = v03.AgentCard.model_validate(await card_of(secured))
    kinds = [type(scheme.root) for scheme in old.security_schemes.values()]
    assert kinds == [v03.HTTPAuthSecurityScheme, v03.APIKeySecurityScheme]
    assert old.security == [{"bearer": []}, {"apiKey": []}]
    for new in (parse_agent_card(await card_of(secured)), ParseDict(await card_of(secured), v1.AgentCard(), True)):
        assert new.security_schemes["bearer"].http_auth_security_scheme.scheme == "bearer"
        assert new.security_schemes["apiKey"].api_key_security_scheme.location == "header"
        assert [list(item.schemes) for item in new.security_requirements] == [["bearer"], ["apiKey"]]


async def test_the_go_client_never_sees_requirements_in_a_shape_that_it_refuses(secured):
    assert "securityRequirements" not in await card_of(secured)
    card = await card_of(secured, {"User-Agent": "Go-http-client/1.1"})
    assert card["securityRequirements"] == [{"schemes": {"bearer": []}}, {"schemes": {"apiKey": []}}]


async def test_the_extended_card_parses_strictly_in_the_version_that_was_asked_for(secured):
    ann = secured.with_key("k")
    new = ParseDict(await ann.call("GetExtendedAgentCard"), v1.AgentCard(), ignore_unknown_fields=False)
    old = v03.AgentCard.model_validate(await ann.call("agent/getAuthenticatedExtendedCard"))
    assert [skill.id for skill in new.skills] == [skill.id for skill in old.skills] == ["echo"]
    assert len(new.security_requirements) == len(old.security) == 2
