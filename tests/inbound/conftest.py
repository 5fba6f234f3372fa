import pytest

from gateway.inbound.admission.gate import Admission
from gateway.server.grpc import serve_grpc
from tests.harness import free_port


@pytest.fixture
def serve_with_grpc(serve, stack):
    """As `serve`. The client also has `grpc`, the address of that port."""

    async def start(**tables):
        address = f"127.0.0.1:{free_port()}"
        gateway = await serve(**tables, gateway={"grpc": address})
        await stack.enter_async_context(serve_grpc(Admission(gateway.runtime), address, gateway.url))
        gateway.grpc = address
        return gateway

    return start
