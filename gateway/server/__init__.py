"""The HTTP entrance: JSON-RPC, A2A, cards and the console. Start at `app`."""
