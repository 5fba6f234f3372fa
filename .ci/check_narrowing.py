"""Finds, in the compiled modules, an attribute that is relied on after a wait in which another task may change it.

mypy keeps `self.x` narrowed across an `await`, and mypyc turns that belief into a check: if the attribute has become
None meanwhile, the compiled build raises TypeError where the plain one goes on. Tests seldom hit such a moment.
The cure is a local variable, or a method that reads the attribute afresh.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from mypy import build
from mypy.literals import literal_hash
from mypy.main import process_options
from mypy.nodes import AwaitExpr, Expression, MemberExpr, MypyFile
from mypy.server.subexpr import get_subexpressions
from mypy.types import Instance, Type, UnionType, get_proper_type


def is_narrowed(read: MemberExpr, types: dict[Expression, Type]) -> bool:
    owner, seen = get_proper_type(types.get(read.expr)), get_proper_type(types.get(read))
    member = owner.type.get(read.name) if isinstance(owner, Instance) else None
    declared = get_proper_type(member.type) if member else None
    if not isinstance(declared, UnionType) or seen is None:
        return False
    return not isinstance(seen, UnionType) or len(seen.items) < len(declared.items)


def stale_reads(tree: MypyFile, types: dict[Expression, Type]) -> Iterator[MemberExpr]:
    """A narrowed read is stale if an `await` has ended since the attribute was last read whole or assigned."""
    steps = [node for node in get_subexpressions(tree) if isinstance(node, AwaitExpr | MemberExpr)]
    fresh, stale = set(), set()

    def place(node: Expression) -> tuple[int, int, bool]:
        # In `a.b if a.b else c` the check stands last and runs first.
        whole = isinstance(node, MemberExpr) and not is_narrowed(node, types)
        return node.end_line or 0, 0 if whole else node.end_column or 0, isinstance(node, AwaitExpr)

    for node in sorted(steps, key=place):
        if isinstance(node, AwaitExpr):
            stale |= fresh
        elif not is_narrowed(node, types):
            fresh.add(literal_hash(node))
            stale.discard(literal_hash(node))
        elif literal_hash(node) in stale:
            yield node


def main() -> int:
    wheel = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    paths = [f"gateway/{module}.py" for module in wheel["hooks"]["custom"]["modules"]]
    sources, options = process_options(["--warn-unreachable", "--follow-imports=silent", "--no-incremental", *paths])
    options.export_types = options.preserve_asts = True
    result = build.build(sources, options)
    problems = result.errors + [
        f"{source.path}:{read.line}: `{read.name}` may have changed since it was checked"
        for source in sources
        for read in stale_reads(result.files[source.module], result.types)
    ]
    print(*problems, sep="\n", end="\n" * bool(problems))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
