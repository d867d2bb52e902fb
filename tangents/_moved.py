"""The import paths of earlier releases, which users' programs and pickles still hold."""

import sys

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


def keep_old_paths() -> None:
    """An old path names the new module. If it is now a folder, that gets the module's names."""
    for old, new in MOVED.items():
        module = sys.modules[f"tangents.{new}"]
        at_old_path = vars(sys.modules.setdefault(f"tangents.{old}", module))
        at_old_path.update(vars(module) | at_old_path)
