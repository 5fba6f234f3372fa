"""An MCP server on the official Python SDK: 2.x speaks the stateless generation, and 1.x the one with sessions."""

import sys
from importlib.metadata import version

import uvicorn
from pydantic import BaseModel
from script import tokens

MAJOR = version("mcp")[0]
if MAJOR == "1":
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp.exceptions import ToolError
else:
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import InputRequiredResult

server = MCPServer("try", log_level="WARNING")


class Colour(BaseModel):
    colour: str


@server.tool(name=f"try.mcp{MAJOR}")
async def act(text: str, ctx: Context):
    if MAJOR != "1" and ctx.input_responses:
        return f"{text}: {ctx.input_responses['colour'].content['colour']}"
    answer = ""
    try:
        async for token in tokens(text):
            answer += token
            await ctx.report_progress(len(answer), message=token)
    except RuntimeError as error:
        raise ToolError(str(error)) from None
    if not text.startswith("ask"):
        return answer
    if MAJOR == "1":
        return f"{text}: {(await ctx.elicit(answer, Colour)).data.colour}"
    form = {"message": answer, "requestedSchema": Colour.model_json_schema()}
    return InputRequiredResult(input_requests={"colour": {"method": "elicitation/create", "params": form}})


uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
