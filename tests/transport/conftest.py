import ssl

import pytest
import trustme
from aiohttp import web

from tests.issuer import Issuer


@pytest.fixture
def listen(aiohttp_server):
    """`await listen(handler)` serves every method and path with it, and gives the origin."""

    async def listen(handler, **options):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        return str((await aiohttp_server(app, **options)).make_url("")).rstrip("/")

    return listen


@pytest.fixture
def server_tls(tmp_path):
    """A server's context, for 127.0.0.1 and agent.test. Its authority is in ca.pem, beside the config."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "agent.test").configure_cert(context)
    return context


@pytest.fixture
async def issuer(aiohttp_server):
    return await Issuer().start(aiohttp_server)
