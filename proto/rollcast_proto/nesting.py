"""Tree operations on nested observations, actions, masks and infos, and on the spaces that describe them.

A mapping, a tuple and a list have branches, as do Gymnasium's Dict and Tuple. Anything else is a leaf.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

KeyPath = tuple[Any, ...]
IsLeaf = Callable[[Any], bool]
"""Selects the containers to treat as leaves. By default those are lists, which stand for arrays."""


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _keys(tree: Any, is_leaf: IsLeaf) -> Any:
    """The keys or indices of the branches, or None for a leaf."""
    if is_leaf(tree):
        return None
    if isinstance(tree, tuple | list) or (hasattr(tree, "spaces") and isinstance(tree, Sequence)):
        return range(len(tree))
    return tree.keys() if isinstance(tree, Mapping) else None


def map_leaves(change: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = _is_list) -> Any:
    """Apply `change` to each leaf of `tree`, together with the matching leaves of the `others`."""
    if (keys := _keys(tree, is_leaf)) is None:
        return change(tree, *others)
    values = [map_leaves(change, tree[k], *[other[k] for other in others], is_leaf=is_leaf) for k in keys]
    if not isinstance(keys, range):
        return dict(zip(keys, values, strict=True))
    if isinstance(tree, list):
        return values
    return tree._make(values) if hasattr(tree, "_make") else tuple(values)  # a graph is a named tuple


def leaves(tree: Any, is_leaf: IsLeaf = _is_list, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf with its path. Keys are sorted, so that their order in a user's dict changes nothing."""
    if (keys := _keys(tree, is_leaf)) is None:
        yield path, tree
        return
    for key in keys if isinstance(keys, range) else sorted(keys, key=str):
        yield from leaves(tree[key], is_leaf, (*path, key))


def value_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree
