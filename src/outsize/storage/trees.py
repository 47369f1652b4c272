"""Naming the leaves of a pytree, and storing its nesting beside them."""

import json
from collections.abc import Callable
from typing import Any

from outsize.errors import StorageError
from outsize.storage.contents import MAX_DEPTH, damaged, parse_json

STRUCTURE = "outsize.tree"  # the key in a file's metadata
VARIABLE = "outsize.variable"  # the key that names a saved DataArray among its coordinates
LONE_LEAF = "data"
_VERSION = 1


def flatten(tree: Any) -> tuple[dict[str, Any], str]:
    """The leaves by name, in JAX's order, and the nesting as text. Other containers become dicts."""
    from jax import tree_util

    leaves: dict[str, Any] = {}

    def visit(node: Any, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise StorageError(f"The tree is nested more than {MAX_DEPTH} deep. Flatten it to save it.")
        if node is None:
            return None
        if tree_util.all_leaves([node]):
            name = "/".join(path) if path else LONE_LEAF
            if name in leaves:
                raise StorageError(f"Two arrays of the tree would both be saved as {name!r}. Rename one.")
            leaves[name] = node
            return name
        root = iter([False])  # the first node asked about is this one, and its children count as leaves
        children, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda _: next(root, True))
        keys = [_plain_key(key) for (key,), _ in children]
        nested = [visit(child, (*path, str(key))) for key, (_, child) in zip(keys, children)]
        if type(node) in (list, tuple):
            return {type(node).__name__: nested}
        return {"dict": list(zip(keys, nested))}

    structure = visit(tree, ())
    return leaves, json.dumps({"version": _VERSION, "tree": structure})


def _plain_key(entry: Any) -> str | int:
    key = next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)
    return key if isinstance(key, str | int) else str(key)


def unflatten(structure: str, leaf: Callable[[str], Any], name: str) -> Any:
    stored = parse_json(structure, name)
    if stored.get("version") != _VERSION:
        raise StorageError(
            f"{name} stores its nesting in version {stored.get('version')}, and this Outsize reads version "
            f"{_VERSION}. Upgrade Outsize, or open each array by its key."
        )

    def build(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise damaged(name, f"its arrays are nested more than {MAX_DEPTH} deep")
        match node:
            case None:
                return None
            case str():
                return leaf(node)
            case {"list": [*children]}:
                return [build(child, depth + 1) for child in children]
            case {"tuple": [*children]}:
                return tuple(build(child, depth + 1) for child in children)
            case {"dict": [*items]} if all(map(_is_item, items)):
                return {key: build(child, depth + 1) for key, child in items}
        raise damaged(name, "the nesting of its arrays cannot be understood")

    return build(stored.get("tree", ...), 0)


def leaf_names(structure: str, name: str) -> list[str]:
    names: list[str] = []
    unflatten(structure, names.append, name)
    return names


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str | int)
