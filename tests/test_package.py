"""The package's layering, and the code in its documentation."""

import ast
import doctest
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import tangents as tg

ROOT = Path(__file__).parent.parent
LAYERS = [
    "_extras",
    "kernels",
    "core",
    "matrices",
    "rules",
    "inference",
    "distributions",
    "processes",
    "fitting",
    "protocol",
    "sum_of_kroneckers",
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
    for path in (ROOT / "tangents").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        assert "jax.core." not in path.read_text() or path.parent.name == "xla", path
        for name in imports(path):
            assert not re.search(r"\._src|hijax", name), path
            is_unstable = re.match(r"jax\.(core|interpreters|extend|experimental)\b", name)
            assert not is_unstable or path.parent.name == "xla", path
            if name.startswith("tangents."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), path


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in (ROOT / "tangents").rglob("*.py")}


def dependencies(module):
    """Our modules that it imports anywhere: at the top, inside a function, or for types alone."""
    for name in imports(SOURCES[module]):
        # A name that is not a module comes from the one before its last dot.
        if (source := name if name in SOURCES else name.rpartition(".")[0]) in SOURCES:
            yield source


def test_modules_have_no_cycle():
    """A late lookup on a package counts as an import of it, and so of all that it imports."""
    graph = {module: set(dependencies(module)) for module in SOURCES}
    # That type stands on the public names as a user's would, and is exported after them.
    graph["tangents"].remove("tangents.sum_of_kroneckers.matrix")
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("tangents.matrices.abstract.base") < order.index(
        "tangents.matrices.diagonal.matrix"
    )
    for module, path in SOURCES.items():
        hidden = re.search(r"importlib|__import__|__subclasses__|sys\.modules\[", path.read_text())
        assert not hidden or module.endswith(("._extras", "._pickles", ".xla.native")), path


def test_private_members_of_matrices_stay_in_their_files():
    classes = [tg.AbstractMatrix]
    for cls in classes:
        classes += [c for c in cls.__subclasses__() if c.__module__ in SOURCES]
    private = {name for cls in classes for name in vars(cls) if re.match(r"_[a-z](?!bc_)", name)}
    assert "_inner" in private
    for path in SOURCES.values():
        nodes = list(ast.walk(ast.parse(path.read_text())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr in private - own:
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"


PUBLIC = ["", ".processes", ".protocol", ".testing", ".optim"]
PUBLIC += [f".interop.{name}" for name in ("numpyro", "distrax", "lineax")]


@pytest.mark.parametrize("suffix", PUBLIC)
def test_public_names_have_examples_and_precise_signatures(suffix):
    """The examples themselves run as doctests."""
    module = importlib.import_module(f"tangents{suffix}")
    for name in module.__all__:
        value = getattr(module, name)
        assert ">>>" in value.__doc__, name
        if isinstance(value, type) and name != "StructuredSolver":  # Lineax sets its signatures
            names = [x for x in vars(value) if x == "__init__" or x[0] != "_"]
            members = [getattr(value, x, None) for x in names]
        else:
            members = [value]
        for function in filter(inspect.isroutine, members):
            for annotation in getattr(function, "__annotations__", {}).values():
                assert not re.search(r"^typing.Any$|, typing.Any\]$", str(annotation)), function


def test_examples_in_methods_run():
    """A public class names its public module, so doctest does not look at its methods."""
    runner = doctest.DocTestRunner()
    for cls in filter(inspect.isclass, vars(tg).values()):
        for name in (name for name in vars(cls) if name[0] != "_"):
            text = getattr(getattr(cls, name, None), "__doc__", None) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, {}, name, None, None))
    assert runner.tries and not runner.failures


def test_import_changes_no_setting_and_needs_no_extra():
    program = """
import sys, equinox, jax, jax.experimental.sparse
before = dict(jax.config.values)
import tangents
import json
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
    without_windows = os.environ | {"MPLBACKEND": "agg"}
    subprocess.run(
        [sys.executable, "-"], input=code_of(page), text=True, check=True, env=without_windows
    )


def test_notebook_builds_the_manuals_first_class_type():
    cells = json.loads((ROOT / "examples/your_own_type.ipynb").read_text())["cells"]
    notebook = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")

    def definitions(code):
        kinds = ast.ClassDef | ast.FunctionDef
        return {
            node.name: ast.dump(node) for node in ast.parse(code).body if isinstance(node, kinds)
        }

    manual = definitions(code_of(ROOT / "docs/types.md"))
    del manual["Simplex"]
    assert "Circulant" in manual
    assert manual.items() <= definitions(notebook).items()
