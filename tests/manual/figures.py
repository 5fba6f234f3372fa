"""Figures read from the manual, for tests that hold the gateway to them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_WORDS = {"an hour": 3600, "a day": 86400}


def stated(page, phrase):
    """The figure that the page has where the phrase has `{}`. A time that is given in words comes in seconds."""
    figure = "|".join([r"\d[\d,]*", *_WORDS])
    pattern = f"({figure})".join(map(re.escape, phrase.split("{}")))
    [found] = re.findall(pattern, " ".join((DOCS / page).read_text("utf-8").split()))
    return _WORDS.get(found) or int(found.replace(",", ""))
