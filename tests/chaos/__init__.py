"""Steady load through a gateway while things break, judged by what the agents ran and what the callers heard."""
