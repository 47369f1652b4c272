"""Users' NumPy functions, as `apply_ufunc` hands them over."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outsize.labelled.array import ChunkedArray, NotLazy, expression_of, in_memory
from outsize.labelled.blocks import Core, blockwise
from outsize.labelled.expression import can_be_lazy
from outsize.storage.boxes import Shape

_LARGEST_SAMPLE = 2**20  # elements of the lane on which a function shows its dtypes


class _Bound:
    """A function with those of its arguments that are the same for every block."""

    def __init__(
        self, function: Callable[..., Any], fixed: Mapping[int, object], kwargs: Mapping[str, object]
    ) -> None:
        self.function, self.fixed, self.kwargs = function, fixed, kwargs
        self.__name__ = getattr(getattr(function, "func", function), "__name__", "The function")

    def __call__(self, *blocks: np.ndarray) -> Any:
        given = iter(blocks)
        places = range(len(blocks) + len(self.fixed))
        return self.function(
            *(self.fixed[k] if k in self.fixed else next(given) for k in places), **self.kwargs
        )


def apply_gufunc(
    function: Callable[..., Any],
    signature: str,
    args: Sequence[Any],
    kwargs: Mapping[str, object],
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
) -> Any:
    """Apply a function, with a signature such as ``(i),(i)->()``, along the axes that come before those."""
    takes, gives = (
        [re.findall(r"\w+", core) for core in re.findall(r"\((.*?)\)", side)]
        for side in signature.split("->")
    )
    sizes = dict(output_sizes or {})
    for x, names in zip(args, takes, strict=True):
        sizes = dict(zip(names, np.shape(x)[np.ndim(x) - len(names) :])) | sizes
    varied = [
        k for k, x in enumerate(args) if isinstance(x, ChunkedArray) or math.prod(_loop(x, len(takes[k]))) > 1
    ]
    call = _Bound(function, {k: x for k, x in enumerate(args) if k not in varied}, kwargs)
    ranks = [len(takes[k]) for k in varied]
    try:
        operands = [expression_of(args[k]) for k in varied]
        if output_dtypes is None:
            shown = call(*(_sample(args[k], rank) for k, rank in zip(varied, ranks)))
            output_dtypes = [np.asarray(x).dtype for x in (shown if len(gives) > 1 else [shown])]
        dtypes = list(
            map(np.dtype, output_dtypes if isinstance(output_dtypes, list | tuple) else [output_dtypes])
        )
        if not all(map(can_be_lazy, dtypes)):
            raise NotLazy
    except NotLazy:
        return in_memory(function, *args, **kwargs)
    if len(dtypes) != len(gives):
        raise ValueError(
            f"output_dtypes has {len(dtypes)} dtypes for {len(gives)} results. Give one for each."
        )
    cores = [Core(tuple(sizes[name] for name in names), dtype) for names, dtype in zip(gives, dtypes)]
    results = tuple(map(ChunkedArray, blockwise(call, operands, cores, ranks)))
    return results if len(results) > 1 else results[0]


def _loop(x: Any, rank: int) -> Shape:
    return np.shape(x)[: np.ndim(x) - rank]


def _sample(x: Any, rank: int) -> np.ndarray:
    core = x.shape[x.ndim - rank :]
    return np.ones(
        (1,) * (x.ndim - rank) + (core if math.prod(core) <= _LARGEST_SAMPLE else (1,) * rank), x.dtype
    )
