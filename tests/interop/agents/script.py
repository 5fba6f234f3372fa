"""What the frameworks' scripted models say."""

import asyncio
import re


async def tokens(text):
    """Repeats the text a word at a time, unless its first word asks for something else."""
    print("ran", text, flush=True)
    match text.split()[0]:
        case "fail":
            raise RuntimeError("Out of paint.")
        case "slow":
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                print("canceled", text, flush=True)
                raise
        case "ask":
            text = "Which colour?"
    for token in re.findall(r"\S+\s*", text):
        yield token
