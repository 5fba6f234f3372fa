"""Turns entries and cards into registry snapshots, and keeps watch over the agents."""
