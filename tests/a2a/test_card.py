import copy

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as v03
from a2a.types import a2a_pb2 as v1
from google.protobuf.json_format import ParseDict

from gateway.a2a.card import read_card, write_card
from tests.a2a.samples import damaged

SKILL = {"id": "s", "name": "S", "description": "d", "tags": ["t"], "examples": ["e"]}
EXTENSION = {"uri": "urn:x", "description": "d", "required": True, "params": {"a": 1}}
COPIED = ("name", "description", "version", "extensions", "input_modes", "output_modes", "extended")


def written(**changes):
    fields = {"name": "n", "description": "d", "version": "1", "url": "http://g/", "skills": [SKILL]}
    fields |= {"extensions": [EXTENSION], "input_modes": ["a/b"], "output_modes": ["c/d"]}
    return write_card(**fields | {"secured": True, "extended": True, "push": False} | changes)


def interface(url, version, binding="JSONRPC", **extra):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version, **extra}


def test_a_written_card_reads_back():
    card = read_card(written())
    assert (card.protocol, card.url, card.streaming, card.extended) == ("1.0", "http://g/", True, True)
    assert (card.skills, card.extensions, card.output_modes) == ({"s": SKILL}, [EXTENSION], ["c/d"])


def test_both_versions_see_two_alternative_schemes():
    old = v03.AgentCard.model_validate(written())
    assert [type(scheme.root) for scheme in old.security_schemes.values()] == [
        v03.HTTPAuthSecurityScheme,
        v03.APIKeySecurityScheme,
    ]
    assert old.security == [{"bearer": []}, {"apiKey": []}]
    for new in (parse_agent_card(copy.deepcopy(written())), ParseDict(written(), v1.AgentCard(), True)):
        assert new.security_schemes["bearer"].http_auth_security_scheme.scheme == "bearer"
        assert new.security_schemes["apiKey"].api_key_security_scheme.location == "header"
        assert [list(item.schemes) for item in new.security_requirements] == [["bearer"], ["apiKey"]]
    assert not [name for name in written(secured=False) if name.startswith("security")]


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
        ({"skills": []}, ("0.3", None, None)),
    ],
)
def test_the_newest_json_rpc_interface_is_chosen(fields, expected):
    card = read_card({"name": "n", **fields})
    assert (card.protocol, card.url, card.tenant) == expected


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ([], "not an agent card"),
        ({"detail": "Not Found"}, "not an agent card"),
        ({"name": "a package"}, "not an agent card"),
        ({"name": "n", "url": "a", "preferredTransport": "GRPC"}, "no JSON-RPC interface"),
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
    for document in damaged(written(secured=False)):
        try:
            card = read_card(document)
        except ValueError:
            continue
        published = written(skills=list(card.skills.values()), **{name: getattr(card, name) for name in COPIED})
        assert v03.AgentCard.model_validate(published).name == parse_agent_card(published).name == card.name
