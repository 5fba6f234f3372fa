"""From `agents.toml` to validated settings."""
