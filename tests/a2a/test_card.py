from dataclasses import replace

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as v03
from a2a.types import a2a_pb2 as v1
from google.protobuf.json_format import MessageToDict, ParseDict

from gateway.a2a.card import read_card
from gateway.inbound.a2a.card_format import card_v1, with_v03_fields
from tests.a2a.samples import damaged

SKILL = {"id": "s", "name": "S", "description": "d", "tags": ["t"], "examples": ["e"]}
EXTENSION = {"uri": "urn:x", "description": "d", "required": True, "params": {"a": 1}}


def interface(url, version, binding="JSONRPC", **extra):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version, **extra}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"supportedInterfaces": [interface("a", "0.3"), interface("b", "1.0.0", tenant="t")]}, ("1.0", "b", "t")),
        ({"supportedInterfaces": [interface("a", "1.0", "GRPC"), interface("b", "0.3.0")]}, ("0.3", "b", None)),
        ({"url": "a", "protocolVersion": "0.2.5"}, ("0.3", "a", None)),
        ({"url": "a", "protocolVersion": "1.0"}, ("0.3", "a", None)),
        (
            {"url": "a", "preferredTransport": "GRPC", "additionalInterfaces": [{"url": "b", "transport": "JSONRPC"}]},
            ("0.3", "b", None),
        ),
        ({"skills": []}, ("0.3", "", None)),
    ],
)
def test_the_newest_json_rpc_interface_is_chosen(fields, expected):
    card = read_card({"name": "n", **fields})
    assert card.interfaces[0][1:] == expected


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ([], "not an agent card"),
        ({"detail": "Not Found"}, "not an agent card"),
        ({"name": "a package"}, "not an agent card"),
        ({"name": "n", "url": "a", "preferredTransport": "GRPC"}, "nor gRPC for 1.0"),
        ({"name": "n", "supportedInterfaces": [interface("a", "2.0")]}, "for A2A 1.0 or 0.3"),
    ],
)
def test_what_cannot_be_called_is_refused(document, error):
    with pytest.raises(ValueError, match=error):
        read_card(document)


def test_skills_are_completed_and_lose_their_security():
    skills = [{"id": "s", "tags": ["t", 1], "examples": "e", "security": [{"oauth": []}]}, {}, "odd"]
    assert read_card({"name": "n", "skills": skills}).skills == {
        "s": {"id": "s", "name": "s", "description": "", "tags": ["t"]}
    }


def test_a_damaged_card_is_refused_or_can_be_published():
    whole = {"name": "n", "description": "d", "version": "1", "skills": [SKILL], "defaultInputModes": ["a/b"]}
    whole |= {"capabilities": {"extensions": [EXTENSION]}, "supportedInterfaces": [interface("http://a/", "1.0")]}
    for document in damaged(whole | {"url": "http://a/", "preferredTransport": "JSONRPC"}):
        try:
            card = read_card(document)
        except ValueError:
            continue
        about = {"name": card.name, "description": card.description, "version": card.version}
        about |= {"skills": list(card.skills.values()), "defaultInputModes": card.input_modes, "defaultOutputModes": []}
        about["capabilities"] = {"extensions": card.extensions, "extendedAgentCard": False}
        published = with_v03_fields(card_v1(about, "http://g/", secured=False))
        assert v03.AgentCard.model_validate(published).name == parse_agent_card(published).name == card.name


def test_bindings_are_preferred_in_order_and_a_listed_address_is_not_taken_for_json_rpc():
    listed = [interface("g", "1.0", "GRPC"), interface("r", "1.0", "HTTP+JSON"), interface("j", "0.3", "JSON-RPC")]
    assert [one.url for one in read_card({"name": "n", "supportedInterfaces": listed}).interfaces] == ["j", "r", "g"]
    assert read_card({"name": "n", "url": "r", "supportedInterfaces": listed[:2]}).interfaces[0].binding == "http+json"


def test_a_card_with_the_proto_files_field_names_reads_the_same():
    fields = {"name": "n", "supportedInterfaces": [interface("r", "1.0", "HTTP+JSON")], "defaultInputModes": ["a/b"]}
    fields |= {"capabilities": {"extendedAgentCard": True}, "skills": [{"id": "s", "inputModes": ["c/d"]}]}
    snake = MessageToDict(ParseDict(fields, v1.AgentCard()), preserving_proto_field_name=True)
    assert replace(read_card(snake), document=fields) == read_card(fields)
