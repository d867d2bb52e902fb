"""The names by which pickles and exported programs know our classes."""

import pickle
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from typing import Any

import equinox as eqx
import jax

from tangents.core.trees import flatten


def register_for_export(prefix: str, classes: Iterable[Any]) -> None:
    """Let an exported program take and return those of these classes that are Equinox modules.

    A node's static fields are stored as the pickle of an instance that holds nothing else.
    """
    for cls in classes:
        if isinstance(cls, type) and issubclass(cls, eqx.Module):
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=f"{prefix}.{cls.__name__}",
                serialize_auxdata=partial(_pickled, cls),
                deserialize_auxdata=lambda data: flatten(pickle.loads(data))[1].node_data()[1],
            )


def _pickled(cls: type, static: Any) -> bytes:
    empty = [flatten(None)[1] for x in fields(cls) if not x.metadata.get("static")]
    build = type(flatten(None)[1]).from_node_data_and_children
    return pickle.dumps(build(jax.tree_util.default_registry, (cls, static), empty).unflatten([]))


def publish(module: dict[str, Any]) -> None:
    """Have pickles name each object of a public module's `__all__` by that module.

    The file that defines it can then move freely.
    """
    for name in module["__all__"]:
        module[name].__module__ = module["__name__"]
