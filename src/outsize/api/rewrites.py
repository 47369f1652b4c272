"""The rewrites, joined to `DiskArray`: each takes one whether or not plain JAX has been switched to."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from outsize import bounded, named, scaled
from outsize.api import wrapped
from outsize.api.jit import jit
from outsize.disk import mode
from outsize.disk.array import DiskArray

P = ParamSpec("P")
R = TypeVar("R")


def _meets_disk(*trees: Any) -> bool:
    return any(isinstance(leaf, DiskArray) for leaf in jax.tree.leaves(trees)) and not mode.is_staging()


def _streaming(f: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _meets_disk(args, kwargs):
            return f(*args, **kwargs)
        with mode.switched_on():
            return wrapped.trimmed(f(*args, **kwargs))

    return call


def _giving_streaming(transformation: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(transformation)
    def transform(*args: P.args, **kwargs: P.kwargs) -> Any:
        return _streaming(transformation(*args, **kwargs))  # type: ignore[arg-type]

    return transform


def _selecting(operation: Callable[P, R]) -> Callable[P, R]:
    """An operation whose size depends on the data, which on files must be traced to be streamed."""

    @functools.wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _meets_disk(args, kwargs):
            return operation(*args, **kwargs)
        return jit(bounded.dynamic(lambda: operation(*args, **kwargs)), out_spaces="disk")()

    return call


as_scaled = _streaming(scaled.as_scaled)
cast_backward = _streaming(scaled.cast_backward)
cast_forward = _streaming(scaled.cast_forward)
data_and_scale = _streaming(scaled.data_and_scale)
rescale = _streaming(scaled.rescale)
autoscale, dynamic, xmap = (
    _giving_streaming(scaled.autoscale),
    _giving_streaming(bounded.dynamic),
    _giving_streaming(named.xmap),
)
compress, nonzero, unique = (
    _selecting(bounded.compress),
    _selecting(bounded.nonzero),
    _selecting(bounded.unique),
)
