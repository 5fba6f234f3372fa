"""Runs MCP's conformance suite against the gateway. `scripts/mcp-conformance` starts it."""
