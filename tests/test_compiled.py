"""What mypyc would accept in the modules that it compiles, and then get wrong."""

import ast
import gc
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HOOKS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]
MODULES = HOOKS["custom"]["modules"]
EXITS_AT_ONCE = {"asyncio.timeout", "asyncio.timeout_at", "time_left", "Liveness"}
KNOWN_BASES = {"NamedTuple", "Protocol", "Exception", "ValueError"}


def nodes(module):
    # Python 3.11's parser fails if a collection runs a finalizer that formats a traceback, and so parses too.
    gc.disable()
    try:
        return ast.walk(ast.parse((ROOT / f"gateway/{module}.py").read_text()))
    finally:
        gc.enable()


@pytest.mark.parametrize("module", MODULES)
def test_a_compiled_coroutine_never_waits_while_it_handles_an_exception(module):
    """It keeps that exception on the thread. Other tasks would see it, and one call could raise another's error."""
    waits = []
    for node in nodes(module):
        if isinstance(node, ast.Try):
            handling = [inner for block in (*node.handlers, *node.finalbody) for inner in ast.walk(block)]
            waits += [inner for inner in handling if isinstance(inner, ast.Await | ast.AsyncFor | ast.AsyncWith)]
        elif isinstance(node, ast.AsyncWith):
            waits += [node for item in node.items if ast.unparse(item).partition("(")[0] not in EXITS_AT_ONCE]
    assert [f"line {node.lineno}" for node in waits] == []


def test_no_class_inherits_across_the_edge_of_what_is_compiled():
    """A compiled class has a fixed layout. With an interpreted base, even an exception, the collector can crash."""
    package = [str(path.relative_to(ROOT / "gateway").with_suffix("")) for path in ROOT.glob("gateway/**/*.py")]
    classes = {module: [node for node in nodes(module) if isinstance(node, ast.ClassDef)] for module in package}
    compiled = {node.name for module in MODULES for node in classes[module]}
    interpreted = {node.name for module in set(package) - set(MODULES) for node in classes[module]}
    mixed = [
        f"{module}: {node.name}({base})"
        for module in package
        for node in classes[module]
        for base in map(ast.unparse, node.bases)
        if (base not in compiled | KNOWN_BASES if module in MODULES else base in compiled - interpreted)
    ]
    assert mixed == []
