"""Runs the examples in docs/flows.md."""

import json
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "flows.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


async def test_each_call_on_the_page_gives_what_it_shows(spawn, tmp_path):
    (module,) = blocks("python")
    (tmp_path / "shop.py").write_text(module)
    gateway = await spawn("\n".join(blocks("toml")))
    calls = re.findall(r"^(\S+) (.+)\n-> (.+)$", "".join(blocks("text")), re.MULTILINE)
    assert len(calls) == PAGE.count("\n-> ") > 0
    for method, params, shown in calls:
        result = await gateway.call(method, **json.loads(params))
        assert result == result | json.loads(shown), params
