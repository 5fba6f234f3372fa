"""Compiles the modules that pyproject.toml lists into the wheel, when HATCH_BUILD_HOOKS_ENABLE=1 asks for it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SETUP = """
from mypyc.build import mypycify
from setuptools import setup

setup(packages=[], ext_modules=mypycify({arguments!r}, opt_level="2", debug_level="0", group_name="gateway._compiled"))
"""
# The extras are not installed during a build, and `.ci/run lint` is what checks the other modules.
MYPY_OPTIONS = ["--ignore-missing-imports", "--follow-imports=silent"]


class CompileHook(BuildHookInterface):
    """Works on a copy: an extension left in the checkout would be imported in place of its edited source."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._copy = copy = Path(tempfile.mkdtemp())
        if version == "editable":
            return
        shutil.copytree(Path(self.root, "gateway"), copy / "gateway")
        sources = [f"gateway/{module}.py" for module in self.config["modules"]]
        script = SETUP.format(arguments=[*MYPY_OPTIONS, *sources])
        subprocess.run([sys.executable, "-c", script, "build_ext", "--inplace"], cwd=copy, check=True)
        build_data["force_include"] |= {str(path): str(path.relative_to(copy)) for path in copy.glob("gateway/**/*.so")}
        build_data["infer_tag"], build_data["pure_python"] = True, False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._copy)
