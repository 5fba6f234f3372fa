"""Runs: their state and events, who owns them, their records, and their recovery. Start at `run`."""
