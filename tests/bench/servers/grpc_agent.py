"""The stub agent's work over gRPC: `PORT`."""

import sys
import uuid

import grpc
import uvloop
from a2a.types import a2a_pb2 as a2a
from a2a.types import a2a_pb2_grpc

from tests.bench.servers.agent import answer


class Agent(a2a_pb2_grpc.A2AServiceServicer):
    async def SendMessage(self, request, context):
        artifact = a2a.Artifact(artifact_id="answer", parts=[a2a.Part(text=answer(request.message.parts[0].text))])
        status = a2a.TaskStatus(state=a2a.TASK_STATE_COMPLETED)
        task = a2a.Task(id=str(uuid.uuid4()), context_id=str(uuid.uuid4()), status=status, artifacts=[artifact])
        return a2a.SendMessageResponse(task=task)


async def serve(port: int) -> None:
    server = grpc.aio.server()
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(Agent(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
