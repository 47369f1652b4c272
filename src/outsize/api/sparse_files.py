"""Sparse matrices whose parts are in a file."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from outsize.disk.mode import switched_on
from outsize.errors import StorageError


class _Parts:
    """A matrix that also gives its arrays by their names in the file, as the dict of a group does."""

    data: jax.Array
    shape: tuple[int, ...]
    _names: tuple[str, ...] = ("data", "indices", "indptr")

    def keys(self) -> tuple[str, ...]:
        return self._names

    def values(self) -> list[jax.Array]:
        return list(map(self._part, self._names))

    def items(self) -> list[tuple[str, jax.Array]]:
        return list(zip(self.keys(), self.values()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, key: object) -> bool:
        return key in (*self._names, "shape")

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)  # type: ignore[misc]
        if key not in self:
            raise KeyError(key)
        return jnp.array(self.shape) if key == "shape" else self._part(key)

    def _part(self, name: str) -> jax.Array:
        return getattr(self, name)


@jax.tree_util.register_pytree_node_class
class StoredCSR(_Parts, sparse.BCSR):  # type: ignore[misc]
    pass


@jax.tree_util.register_pytree_node_class
class StoredCSC(_Parts, sparse.CSC):  # type: ignore[misc]
    pass


@jax.tree_util.register_pytree_node_class
class StoredCOO(_Parts, sparse.BCOO):  # type: ignore[misc]
    _names = ("data", "row", "col")

    def _part(self, name: str) -> jax.Array:
        return self.data if name == "data" else self.indices[:, int(name == "col")]


class _WithMatrices(dict[str, Any]):
    """The arrays of a container. The key of a group that is a sparse matrix gives that."""

    def __init__(self, arrays: Mapping[str, Any], layouts: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self.layouts = layouts

    def __missing__(self, key: str) -> Any:
        parts = {name.removeprefix(f"{key}/"): x for name, x in self.items() if name.startswith(f"{key}/")}
        return _matrix(parts, *self.layouts[key])


jax.tree_util.register_pytree_with_keys(
    _WithMatrices,
    lambda self: ([(jax.tree_util.DictKey(key), self[key]) for key in sorted(self)], tuple(sorted(self))),
    lambda keys, arrays: dict(zip(keys, arrays)),  # type: ignore[arg-type, return-value]
)


def _matrix(parts: Mapping[str, Any], kind: str, shape: list[int]) -> Any:
    """The constructors would load the parts."""
    needed = (
        {"data", "indices", "indptr"}
        if kind != "coo"
        else {"data", *(["coords"] if "coords" in parts else ["row", "col"])}
    )
    if missing := needed - parts.keys():
        raise StorageError(
            f"The sparse matrix lacks {', '.join(sorted(missing))}. Copy or write its file again."
        )
    facts = {"shape": tuple(shape), "indices_sorted": False, "unique_indices": False}
    with switched_on():
        if kind == "coo":
            indices = parts["coords"].T if "coords" in parts else jnp.stack([parts["row"], parts["col"]], 1)
            return StoredCOO.tree_unflatten(facts, (parts["data"], indices))
        dtype = jnp.promote_types(parts["indices"].dtype, parts["indptr"].dtype)
        arrays = (
            parts["data"],
            *(x if x.dtype == dtype else x.astype(dtype) for x in (parts["indices"], parts["indptr"])),
        )
    if arrays[2].shape != (shape[kind == "csc"] + 1,) or arrays[0].shape != arrays[1].shape:
        raise StorageError(
            f"The parts of the sparse matrix do not suit its shape {shape}. Write its file again."
        )
    return (
        StoredCSR.tree_unflatten(facts, arrays)
        if kind == "csr"
        else StoredCSC.tree_unflatten({"shape": facts["shape"]}, arrays)
    )


def with_matrices(arrays: dict[str, Any], key: str | None, described: str) -> Any:
    """Return the arrays of a group as its matrix, or with the matrices among them."""
    group, layouts = (key or "").strip("/"), json.loads(described)
    if group in layouts:
        return _matrix(arrays, *layouts[group])
    prefix = f"{group}/".lstrip("/")
    inside = {name.removeprefix(prefix): x for name, x in layouts.items() if name.startswith(prefix)}
    return _WithMatrices(arrays, inside) if inside else arrays
