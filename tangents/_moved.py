"""The import paths of earlier releases, which users' programs and pickles still hold."""

import sys
from collections.abc import Callable
from typing import Any

from tangents.matrices import AbstractPDMatrix, SparseSymmetric, SymmetricBanded
from tangents.matrices.abstract.definite import definite

# Each folder, and the modules that were once in its parent.
_INTO_FOLDERS = {
    "kernels.xla": "lasting",
    "matrices.abstract": "base composite costs definite linear operators overrides traits",
    "matrices.dispatch": "algebra coupling pairs rescaled table",
    "matrices.reading": "inputs operands",
    "distributions.conditioning": "laplace product",
    "distributions.divergences": "kl wasserstein",
    "distributions.free": "roles",
}
MOVED = {
    f"{folder.partition('.')[0]}.{name}": f"{folder}.{name}"
    for folder, names in _INTO_FOLDERS.items()
    for name in names.split()
} | {
    "matrices.gram": "matrices.low_rank",
    "matrices.sparse": "matrices.jax_sparse",
    "distributions.conditioning": "distributions.conditioning.posterior",
    "distributions.free": "distributions.free.parameters",
}
# The classes that `protocol.definite` once gave, and the matrix that the fields of each stand for.
RETIRED: dict[str, Callable[..., Any]] = {
    "matrices.definite.Definite": lambda matrix: matrix,
    "matrices.banded.DefiniteBanded": lambda bands, **_: SymmetricBanded(bands),
    "matrices.sparse_symmetric.DefiniteSparse": lambda values, pattern, **_: SparseSymmetric(
        values, pattern
    ),
}


def _stand_in(name: str, rebuild: Callable[..., Any]) -> type:
    """A class whose pickles open as what `definite` gives today."""

    def become(self: Any, fields: dict[str, Any]) -> None:
        matrix = definite(rebuild(**fields))
        vars(self).update(vars(matrix))
        object.__setattr__(self, "__class__", type(matrix))

    return type(name, (AbstractPDMatrix,), {"to_dense": None, "__setstate__": become})


def keep_old_paths() -> None:
    """An old path names the new module. If it is now a folder, that gets the module's names."""
    for old, new in MOVED.items():
        module = sys.modules[f"tangents.{new}"]
        at_old_path = vars(sys.modules.setdefault(f"tangents.{old}", module))
        at_old_path.update(vars(module) | at_old_path)
    for path, rebuild in RETIRED.items():
        old, _, name = path.rpartition(".")
        setattr(sys.modules[f"tangents.{old}"], name, _stand_in(name, rebuild))
