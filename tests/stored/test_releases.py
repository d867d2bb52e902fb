"""Files that each release wrote still open, whole."""

import io
import pickle
import platform
import sys
from importlib.util import find_spec

import equinox as eqx
import jax
import numpy as np
import pytest

import tangents as tg
from tests.stored.objects import FOLDER, S, objects, results_of_version_3, ring
from tests.zoo import assert_close, twin


@pytest.mark.parametrize("version", [1, 2, 3])
def test_pickles_and_leaves_open(version):
    expected = objects(version)
    blank = jax.tree.map(lambda x: 0 * x, expected)
    pickled = pickle.loads((FOLDER / f"version_{version}.pickle").read_bytes())
    for found in (pickled, eqx.tree_deserialise_leaves(FOLDER / f"version_{version}.eqx", blank)):
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert_close(tuple(found), tuple(expected), 1e-15)
    assert_close(tg.constrained(pickled[-1]), tg.constrained(expected[-1]))


def test_free_sparse_parameters_of_version_2_open_with_a_warning():
    with pytest.warns(UserWarning, match="order of elimination"):
        free = pickle.loads((FOLDER / "version_2_free_sparse.pickle").read_bytes())
    is_alike = (platform.libc_ver()[0], platform.machine()) == ("glibc", "x86_64")
    if is_alike and find_spec("pymetis"):  # as on the platform that wrote the file
        assert_close(twin(tg.constrained(free)), twin(ring()))


def test_every_released_name_unpickles_from_its_released_path():
    for line in (FOLDER / "paths.txt").read_text().splitlines():
        module, name = line.split()
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert found.__name__ == name
        # A sum of tangents and a sum of kernels share their name with the matrix, which is newer.
        assert found.__module__ == module if name == "Sum" else found is getattr(tg, name, found)


def test_matrices_that_version_2_read_as_definite_open():
    for A in pickle.loads((FOLDER / "version_2_definite.pickle").read_bytes()):
        assert A.matrix_traits.definite
        assert_close(tg.to_dense(A), S)
        assert_close(tg.logdet(A), np.log(5))


def test_results_of_version_3_open():
    expected = results_of_version_3()
    blank = jax.tree.map(np.zeros_like, expected)
    pickled = pickle.loads((FOLDER / "version_3_results.pickle").read_bytes())
    for found in (pickled, eqx.tree_deserialise_leaves(FOLDER / "version_3_results.eqx", blank)):
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert_close(
            *(jax.tree.map(lambda x: np.array(x, float), tuple(y)) for y in (found, expected))
        )


def test_free_sparse_leaves_of_version_3_open():
    def skip_marks(file, x):
        return eqx.default_deserialise_filter_spec(file, x) if np.size(x) else x

    like = jax.tree.map(np.zeros_like, tg.unconstrained(ring()))
    found = eqx.tree_deserialise_leaves(FOLDER / "version_3_free_sparse.eqx", like, skip_marks)
    if len(jax.tree.leaves(like)) == 1:  # as on the platform that wrote the file
        assert eqx.tree_equal(
            found, eqx.tree_deserialise_leaves(FOLDER / "version_3_free_sparse.eqx", like)
        )
        assert_close(twin(tg.constrained(found)), twin(ring()))


def test_new_pickles_name_public_classes_by_their_public_modules():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps([*objects(3), *results_of_version_3()]))).load()
    assert {("tangents", "MvNormal"), ("tangents.processes", "Matern")} <= named
    public = [getattr(tg, name) for name in tg.__all__]
    assert all(
        module == "tangents"
        for module, name in named
        if getattr(sys.modules[module], name) in public
    )
