"""Inputs of two sizes. The large one is seeded prose in several scripts, with quotes and line breaks to escape."""

import random

_WORDS = ["order", "refund", "the", "of", "2027", '"urgent"', "naïve", "счёт", "注文", "🙂", "a/b", "C:\\tmp", "end.\n"]


def prose(size: int, seed: int = 0) -> str:
    """About this many bytes of UTF-8."""
    return " ".join(random.Random(seed).choices(_WORDS, k=size * len(_WORDS) // len(" ".join(_WORDS).encode())))


LABELS = {"small": "", "200 kB": prose(200_000)}
"""What goes before a call's own `N:0`, by the name of the size."""
CONNECTIONS = {"small": 32, "200 kB": 4}
