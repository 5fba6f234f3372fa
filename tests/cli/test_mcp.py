import json

from aiohttp import web

from tests.harness import free_port

PING = b'{"jsonrpc": "2.0", "id": 7, "method": "ping"}\n'


async def test_the_bridge_answers_bad_lines_and_says_that_no_gateway_is_there(cli):
    done = await cli("mcp", "--url", f"http://127.0.0.1:{free_port()}", stdin=b"{\n\n[]\n" + PING)
    replies = [json.loads(line) for line in done.out.splitlines()]
    assert [(reply["id"], reply["error"]["code"]) for reply in replies] == [(None, -32700), (None, -32600), (7, -31002)]
    assert done.code == 0


async def test_the_bridge_gives_a_refusal_its_requests_id(cli, serve):
    gateway = await serve(callers={"me": {"key": "k" * 32}})
    reply = (await cli("mcp", "--url", gateway.url, stdin=PING)).json
    assert (reply["id"], reply["error"]["code"]) == (7, -31007)


async def test_the_bridge_answers_a_request_whose_stream_ends_without_its_response(cli, aiohttp_raw_server):
    async def cut_short(request):
        return web.Response(text=": keep-alive\n\n", content_type="text/event-stream")

    reply = (await cli("mcp", "--url", str((await aiohttp_raw_server(cut_short)).make_url("/")), stdin=PING)).json
    assert (reply["id"], reply["error"]["code"]) == (7, -31004)
