"""What the library knows about each registered class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TypeVar

import jax

from tangents.core.errors import TangentError

T = TypeVar("T", bound=type)
Hook = Callable[..., Any] | None


@dataclass(frozen=True)
class Shortcuts:
    """Ways around the dense embedding, for types whose matrices are too large to form.

    Each hook sees a whole batch, obeys the same law as the function it serves, and may return
    `NotImplemented` to get the default.

    Attributes:
        project: `(x, G, weight) -> fields`, for `weight * G`, where `G` is an `Outer` or a
            registered value.
        project_tangent: `(x, V) -> fields`, where `V` is an array or either of those.
        to_natural: `(x, g) -> matrix`.
        pushforward: `(x, t) -> matrix`.
        fields_are_entries: `x -> bool`, true if a value of the class means the same as fields
            and as a matrix, so that rules may return it bare.
        has_pattern: `x -> bool`, for sparse types: true if `x` brings its own pattern, and so
            is natural even for a primal of its class.
    """

    project: Hook = None
    project_tangent: Hook = None
    to_natural: Hook = None
    pushforward: Hook = None
    fields_are_entries: Hook = None
    has_pattern: Hook = None


@dataclass(frozen=True)
class Registration:
    embed: Hook = None
    project: Hook = None
    constrain: Hook = None
    mask: Hook = None
    views: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    ranks: Any = None
    shortcuts: Shortcuts = Shortcuts()


_declared: dict[type, dict[str, Any]] = {}
_UNREGISTERED = Registration()

# Part of the key of every compilation that the library caches, so that none outlives a change.
revision = 0


def invalidate() -> None:
    global revision
    revision += 1
    _merged.cache_clear()


def register(
    cls: T,
    *,
    embed: Hook = None,
    project: Hook = None,
    constrain: Hook = None,
    views: Mapping[str, Callable[..., Any]] | None = None,
    mask: Hook = None,
    ranks: Mapping[str, int] | Callable[[Any], Mapping[str, int] | None] | None = None,
    shortcuts: Shortcuts | None = None,
) -> T:
    """Teach the library a pytree class, yours or a third party's, and return the class.

    Subclasses inherit whatever they do not register themselves. Registering again replaces.

    Args:
        cls: Any pytree class.
        embed: `x -> array`, the dense array that one value stands for. This alone is enough.
        project: `(x, G) -> fields`, a fast path for a dense natural `G`. It must equal the
            gradient of `jnp.sum(G * embed(x)).real`.
        constrain: `(x, g) -> g`, idempotent and linear in `g`. It runs last on every canonical
            cotangent, for example to keep it in a sphere's tangent plane.
        views: Derived quantities, `{name: x -> value}`, that `Structural` may name.
        mask: `g -> g`, which clears or symmetrises the storage that `embed` does not read.
        ranks: `{field: number of axes in one value}`, or a function of `x` that returns it.
            Further leading axes are then a batch, and the functions above still see one value.
            A field that holds a matrix type counts as 2.
        shortcuts: Hooks that avoid the dense embedding.
    """
    if not (isinstance(cls, type) and jax.tree_util.is_tree_node(cls)):
        raise TangentError(
            f"register takes a pytree class, but got {cls!r}. Subclass `equinox.Module`, or use "
            "`jax.tree_util.register_dataclass` first."
        )
    given = (embed, project, constrain, mask, views, ranks, shortcuts)
    names = (f.name for f in fields(Registration))
    _declared[cls] = {k: v for k, v in zip(names, given, strict=True) if v is not None}
    invalidate()
    return cls


@cache
def _merged(cls: type) -> Registration:
    inherited = [_declared[base] for base in reversed(cls.__mro__) if base in _declared]
    merged: dict[str, Any] = {}
    for own in inherited:
        if "embed" in own:  # fast paths for another embedding would break the law
            merged = {k: v for k, v in merged.items() if k not in ("project", "mask", "shortcuts")}
        merged |= own
    return Registration(**merged) if inherited else _UNREGISTERED


def lookup(x: object) -> Registration:
    return _merged(type(x))  # type: ignore[arg-type]


def is_registered(x: object) -> bool:
    return lookup(x) is not _UNREGISTERED


def is_embedded(x: object) -> bool:
    return lookup(x).embed is not None


def is_guarded(x: object) -> bool:
    """Whether a value of this class reads differently as fields and as a matrix."""
    plain = lookup(x).shortcuts.fields_are_entries
    return is_embedded(x) and not (plain and plain(x))


def is_constrained(tree: object) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: lookup(x).constrain is not None)
    return any(lookup(node).constrain for node in nodes)
