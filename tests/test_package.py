"""The package's layering, and the code in its documentation."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "_extras",
    "kernels",
    "core",
    "matrices",
    "rules",
    "distributions",
    "testing",
    "optim",
    "interop",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_use_public_jax():
    for path in (ROOT / "tangents").glob("*/*.py"):
        for name in imports(path):
            assert not re.search(r"\._src|hijax", name), path
            if name.startswith("tangents."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(path.parent.name), path


def test_import_changes_no_setting_and_needs_no_extra():
    program = """
import sys, equinox, jax, jax.experimental.sparse
before = dict(jax.config.values)
import tangents
assert dict(jax.config.values) == before
assert not {"optax", "numpyro", "distrax", "lineax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page):
    """Each page in a new process with JAX's defaults, as a reader would run it."""
    subprocess.run([sys.executable, "-"], input=code_of(page), text=True, check=True)
