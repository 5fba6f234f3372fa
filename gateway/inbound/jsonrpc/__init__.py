"""JSON-RPC 2.0, and the gateway's own methods."""
