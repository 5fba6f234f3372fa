import hashlib
import hmac
import json
import re
import time
from pathlib import Path
from urllib.parse import quote

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from gateway import ConfigError, Gateway
from tests import fake_agent as fake
from tests.harness import free_port

MANUAL = Path(__file__).parents[2] / "docs/hosts.md"
CALLERS = {"alice": {"key": "alice-key"}, "bob": {"key": "bob key"}}
OAUTH = {"token_url": "http://127.0.0.1:1", "client_id": "id", "client_secret": "hunter2"}


def save_recipe(folder, name):
    (folder / name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", MANUAL.read_text(), re.DOTALL)[1])


@pytest.mark.parametrize(
    ("sent", "forwarded"),
    [
        ([("Authorization", "Bearer alice-key")], {}),
        ([("Authorization", "bearer  bob key")], {}),
        ([("X-API-Key", "alice-key"), ("Authorization", "Bearer alice-key"), ("X-Own", "Token bob key")], {}),
        ([("X-API-Key", "alice-key"), ("Authorization", "Bearer x"), ("Authorization", "Bearer alice-key")], {}),
        ([("X-API-Key", "alice-key"), ("Authorization", "Bearer theirs")], {"Authorization": ["Bearer theirs"]}),
        ([("X-API-Key", "alice-key"), ("X-Own", "a"), ("X-Own", "b")], {"X-Own": ["a", "b"]}),
    ],
)
async def test_a_gateway_key_is_never_forwarded(serve, worker, session, sent, forwarded):
    names = ["Authorization", "x-api-key", "X-Own"]
    flow = {"type": "workflow", "steps": [{"id": "a", "skill": "echo"}]}
    agents = {"a": {"url": worker.url}, "flow": flow}
    gateway = await serve(defaults={"forward_headers": names}, agents=agents, callers=CALLERS)
    for skill in ("echo", "flow"):
        call = {"jsonrpc": "2.0", "id": 1, "method": "skill.execute", "params": {"skill": skill}}
        async with session.post(gateway.url, json=call, headers=sent) as response:
            assert "result" in await response.json()
        got = worker.sends[-1].headers
        assert {name: got.getall(name) for name in names if name in got} == forwarded


@pytest.mark.parametrize("own", [{"headers": {"authorization": "x"}}, {"oauth": OAUTH}])
@pytest.mark.parametrize("inherited", [False, True])
def test_a_header_that_is_both_set_and_forwarded_is_a_config_error(write_config, own, inherited):
    entry = {"url": "http://127.0.0.1:1", "forward_headers": "Authorization", **({} if inherited else own)}
    with pytest.raises(ConfigError, match=r"agents\.a\.forward_headers: Authorization is also set by"):
        Gateway.from_file(write_config(defaults=own if inherited else {}, agents={"a": entry}))


async def test_a_list_that_comes_on_several_lines_is_passed_on_whole(gateway, worker, session):
    lists = {"A2A-Extensions": ["urn:a", "urn:b"], "tracestate": ["a=1", "b=2"], "baggage": ["c=3", "", "d=4"]}
    headers = [(name, line) for name, lines in lists.items() for line in lines]
    headers.append(("traceparent", f"00-{'a' * 32}-{'b' * 16}-01"))
    call = {"jsonrpc": "2.0", "id": 1, "method": "skill.execute", "params": {"skill": "echo"}}
    async with session.post(gateway.url, json=call, headers=headers):
        assert [worker.sends[0].headers[name] for name in lists] == ["urn:a,urn:b", "a=1,b=2", "c=3,d=4"]


async def test_a_session_begins_with_the_first_message_of_an_anonymous_caller(serve, worker):
    gateway = await serve(agents={"a": {"url": worker.url, "session_header": "X-Session"}})
    await gateway.execute(contextId=(await gateway.execute())["contextId"]), await gateway.execute()
    first, second, other = (call.headers["X-Session"] for call in worker.sends)
    assert first == second != other


async def test_a_session_header_is_one_value_for_each_callers_conversation(serve, worker):
    gateway = await serve(agents={"a": {"url": worker.url, "session_header": "X-Session"}}, callers=CALLERS)
    alice, bob = gateway.with_key("alice-key"), gateway.with_key("bob key")
    worker.always(fake.ask())
    first = await alice.execute()
    await alice.call("GetTask", id=first["taskId"])
    await alice.execute(taskId=first["taskId"])
    await alice.call("CancelTask", id=first["taskId"])
    await alice.execute(contextId=first["contextId"])
    assert {"GetTask", "CancelTask"} < {call.name for call in worker.calls}
    (session_id,) = {call.headers["X-Session"] for call in worker.calls}
    assert len(session_id) >= 33
    await alice.execute(), await bob.execute(contextId=first["contextId"])
    await alice.execute(contextId="default"), await bob.execute(contextId="default")
    assert len({call.headers["X-Session"] for call in worker.calls}) == 5


def sigv4_signature(request, body, secret):
    """What AWS would compute from the bytes that arrived."""
    scope, signed = re.search(r"Credential=\w+/(\S+), SignedHeaders=(\S+),", request.headers["Authorization"]).groups()
    path, _, query = request.raw_path.partition("?")
    fields = "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";"))
    canonical = "\n".join([request.method, quote(path), query, fields, signed, hashlib.sha256(body).hexdigest()])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for step in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, step.encode(), "sha256")
    return key.hex()


async def test_the_sigv4_recipe_signs_the_card_and_the_call(serve, worker, session, listen, tmp_path, monkeypatch):
    variables = {"ACCESS_KEY_ID": "AKID", "SECRET_ACCESS_KEY": "s3", "EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"SESSION_TOKEN": "temporary"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    save_recipe(tmp_path, "aws_auth.py")
    verdicts = []

    async def agentcore(request):
        body = await request.read()
        verdicts.append(
            (request.method, request.headers["Authorization"][-64:] == sigv4_signature(request, body, "s3"))
        )
        url = f"http://127.0.0.1:{worker.port}{request.path.partition('/invocations')[2]}"
        async with session.request(request.method, url, data=body, headers={"A2A-Version": "1.0"}) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    arn = quote("arn:aws:bedrock-agentcore:us-east-1:1:runtime/billing", safe="")
    url = f"{await listen(agentcore)}/runtimes/{arn}/invocations/"
    gateway = await serve(agents={"a": {"url": url, "endpoint": url, "auth": "aws_auth:headers"}})
    assert (await gateway.execute(content="naïve"))["text"] == "naïve"
    assert set(verdicts) == {("GET", True), ("POST", True)}


async def test_the_google_recipe_fetches_one_id_token_for_the_agents_origin(
    serve, worker, listen, tmp_path, monkeypatch
):
    key, issued = rsa.generate_private_key(65537, 2048), []

    async def google(request):
        asked = jwt.decode((await request.post())["assertion"], key.public_key(), ["RS256"], {"verify_aud": False})
        issued.append(jwt.encode({"aud": asked["target_audience"], "exp": int(time.time()) + 3600}, key, "RS256"))
        return web.json_response({"id_token": issued[-1]})

    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    account = {"type": "service_account", "client_email": "gateway@example.com", "private_key": pem.decode()}
    (tmp_path / "account.json").write_text(json.dumps(account | {"token_uri": await listen(google)}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    # Should the library ever try Google itself, that ends at a closed port here.
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    save_recipe(tmp_path, "google_id.py")
    gateway = await serve(agents={"a": {"url": worker.url, "auth": "google_id:headers"}})
    await gateway.execute(), await gateway.execute()
    (token,) = issued
    assert [call.headers["Authorization"] for call in worker.sends] == [f"Bearer {token}"] * 2
    jwt.decode(token, key.public_key(), ["RS256"], audience=f"http://127.0.0.1:{worker.port}")


@pytest.mark.parametrize(
    "body", ["raise KeyError(body)", "return None", r"return {'X': 'a\r\nY: b'}", "return {'Content-Length': '0'}"]
)
async def test_nothing_is_sent_when_an_auth_function_fails(serve, worker, tmp_path, caplog, body):
    (tmp_path / "broken_auth.py").write_text(f"async def headers(method, url, body):\n    {body}\n")
    entry = {"type": "http", "url": worker.url, "auth": "broken_auth:headers", "retry": 1}
    error = await (await serve(agents={"a": entry})).error("skill.execute", skill="a", content="PRIVATE")
    assert (error.reason, error.ran, worker.calls) == ("AGENT_UNAVAILABLE", "no", [])
    assert "`auth` function failed" in caplog.text and "PRIVATE" not in caplog.text + error.message


def test_an_auth_function_must_take_three_arguments(write_config):
    with pytest.raises(ConfigError, match=r"agents\.a\.auth: expected a function that takes 3 arguments"):
        Gateway.from_file(write_config(agents={"a": {"url": "http://127.0.0.1:1", "auth": "json:dumps"}}))


async def test_a_secret_can_go_in_the_form_with_resources(serve, worker, listen):
    grants = []

    async def issue(request):
        grants.append((request.headers.get("Authorization"), list((await request.post()).items())))
        return web.json_response({"access_token": "t"})

    oauth = OAUTH | {"token_url": await listen(issue), "client_secret_post": True, "resource": ["urn:a", "urn:b"]}
    await (await serve(agents={"a": {"url": worker.url, "oauth": oauth}})).execute()
    form = [("grant_type", "client_credentials"), ("resource", "urn:a"), ("resource", "urn:b")]
    assert grants == [(None, [*form, ("client_id", "id"), ("client_secret", "hunter2")])]


async def test_the_log_says_why_a_grant_or_a_handshake_was_refused(serve, agent, worker, listen, server_tls, caplog):
    async def issue(request):
        return web.json_response({"error": "invalid_client", "error_description": "hunter2 has expired"}, status=401)

    untrusted = {"url": (await agent(ssl=server_tls)).url, "skills": "echo"}
    ungranted = {"url": worker.url, "skills": "echo", "oauth": OAUTH | {"token_url": await listen(issue)}}
    gateway = await serve(agents={"tls": untrusted, "oauth": ungranted, "plain": {"url": worker.url}})
    assert (await gateway.execute())["agent"] == "plain"
    causes = {record.message: getattr(record, "cause", None) for record in caplog.records}
    assert causes["no OAuth token was granted"] == "the issuer answered HTTP 401: invalid_client: *** has expired"
    assert "unable to get local issuer certificate" in causes["a TLS handshake failed"]
