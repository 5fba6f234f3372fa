"""A JSON-RPC 2.0 gateway for A2A agents."""
