"""Giving what a file holds the classes of a pytree that the user has."""

from typing import Any

import jax
import numpy as np

from outsize.disk.mode import switched_on
from outsize.errors import StorageError
from outsize.storage import trees


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        leaf.dtype, jax.dtypes.prng_key
    )


def _is_function(leaf: object) -> bool:
    return callable(leaf) and not hasattr(leaf, "shape")


def storable(tree: Any) -> Any:
    """Return a pytree with its keys as their words, and without functions such as a layer's activation."""
    if not any(is_key(leaf) or _is_function(leaf) for leaf in jax.tree.leaves(tree)):
        return tree
    with switched_on():
        return jax.tree.map(
            lambda x: jax.random.key_data(x) if is_key(x) else None if _is_function(x) else x, tree
        )


def filled(like: Any, opened: Any, name: str) -> Any:
    """Return ``like`` with each array replaced by the one of the same name."""
    stored, wanted = trees.flatten(opened)[0], trees.flatten(like)[0]

    def restore(key: str, model: Any) -> Any:
        if _is_function(model) or isinstance(model, str):
            return model
        array = stored.get(key, stored.get(key.replace("/", ".")))  # as PyTorch and Hugging Face name them
        if array is None:
            raise StorageError(
                f"{name} has no array {key!r}, which like= has. Its keys start {list(stored)[:10]}."
            )
        shape = jax.eval_shape(jax.random.key_data, model).shape if is_key(model) else np.shape(model)
        if array.shape != shape:
            raise StorageError(
                f"{key!r} has the shape {array.shape} in {name}, and {shape} in like=. Match them."
            )
        if is_key(model):
            return jax.random.wrap_key_data(jax.device_put(np.asarray(array)), dtype=model.dtype)
        return type(model)(np.asarray(array)) if type(model) in (bool, int, float, complex) else array

    return jax.tree.unflatten(jax.tree.structure(like), [restore(*item) for item in wanted.items()])
