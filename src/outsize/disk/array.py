"""Arrays on disk, as JAX values."""

import functools
import html
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from outsize.disk.methods import Indexer, add_array_methods
from outsize.disk.mode import TRACE, is_off, is_staging, switched_on
from outsize.disk.values import LazyValue
from outsize.engine import settings
from outsize.errors import BudgetError, OutsizeError, UnsupportedError, format_bytes
from outsize.ir.functions import ArgumentError
from outsize.machine import Machine
from outsize.runtime import arrays
from outsize.storage import MemorySource, ScratchArray, Source, is_reader, open_source
from outsize.storage.blocks import read_block
from outsize.storage.boxes import is_numeric

_MOST_SHOWN = 1000  # elements, as many as NumPy prints in full


class ModeError(OutsizeError, TypeError):
    """Plain JAX was given a `DiskArray` while the mode is off."""


class DiskArray(Tracer):
    """An array in a file, or one that will be computed when it is needed. Immutable, but for `update_`.

    Its operators and methods are those of ``jax.Array``, and keep to the memory budget. Other JAX functions
    take it after `set_memory_budget`.

    ``dtype`` follows the x64 setting, while ``np.asarray`` gives the file's own. An opened file is pickled by
    name, and any other array by value. ``jax.device_get`` and ``jax.device_put`` leave it on disk.

    >>> import numpy as np, outsize as oz
    >>> x = oz.DiskArray.from_numpy(np.arange(6.0).reshape(2, 3))
    >>> x - 1
    DiskArray(float32[2,3], 24 B, not computed yet)
    >>> float(((x - 1) ** 2).sum())
    31.0
    """

    _select: Callable[..., "DiskArray"]  # `masks` sets this
    _attracts_results = True  # whether results of its shape join it on disk

    def __init__(self, source: Source, dtype: Any = None) -> None:
        if not isinstance(source, Source):
            is_path = isinstance(source, str | os.PathLike)
            fix = (
                f"oz.open({os.fspath(source)!r})"
                if is_path
                else "oz.open(path) or DiskArray.from_numpy(array)"
            )
            raise ArgumentError(
                f"A DiskArray is not made from a {type(source).__name__} directly. Use {fix}."
            )
        self._hold(LazyValue(ShapedArray(source.shape, source.dtype if dtype is None else dtype), source))

    @classmethod
    def _of(cls, contents: LazyValue) -> "DiskArray":
        array = cls.__new__(cls)
        array._hold(contents)
        return array

    def _hold(self, contents: LazyValue) -> None:
        if not contents.is_held:
            contents.owner = weakref.ref(self)
        self._trace, self._current = TRACE, contents

    @property
    def aval(self) -> Any:  # type: ignore[override]
        """Follows the x64 setting, which may change after a file is opened."""
        aval = self._current.aval
        dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
        return aval if dtype == aval.dtype else _narrowed(aval, dtype)

    def _stored(self) -> Source:
        """What holds the elements, which are computed first if need be."""
        return self._current.stored()

    def _checked(self) -> Source:
        """`_stored`, for reading now: an error if the file has changed since it was opened."""
        source = self._stored()
        source.check()
        source.unpack(settings.current().scratch)
        return source

    def _operand(self) -> LazyValue:
        """The contents as they are now, for a step to read."""
        if self.dtype != self._current.aval.dtype:  # only reading can narrow
            self._stored()
        return self._current

    @classmethod
    def from_numpy(cls, array: Any) -> "DiskArray":
        """A copy of ``array`` in scratch space, in the array's own dtype.

        >>> import outsize as oz
        >>> oz.DiskArray.from_numpy([[1, 2, 3]]).shape
        (1, 3)
        """
        if isinstance(array, DiskArray):
            return cls(_scratch_copy(array._stored()), array._current.aval.dtype)
        if is_reader(array):
            return cls(_scratch_copy(open_source(array, decode=False)))
        if isinstance(array, Tracer):
            raise ArgumentError("from_numpy needs the elements, so it cannot take a traced value.")
        if isinstance(array, jax.Array):
            with jax.core.eval_context():
                return cls(_scratch_copy(arrays.as_source(array)), array.dtype)
        array = np.asarray(array)
        if not is_numeric(array.dtype):
            raise ArgumentError(
                f"A DiskArray holds numbers or booleans, not {array.dtype}. Convert the array."
            )
        return cls(_scratch_copy(MemorySource(array, "The array")))

    @property
    def filename(self) -> str | None:
        """The file that holds the array, which is computed first if it is lazy.

        None if the array is remote, or joins several files.

        >>> import os, outsize as oz
        >>> x = oz.DiskArray.from_numpy([1.0, 2.0])
        >>> os.path.exists(x.filename)
        True
        """
        path = _exposed(self._stored()).path
        return None if path is None else str(path)

    def to_memmap(self) -> np.memmap:
        """A read-only map of the elements in the file's own dtype. It stays valid after this array is gone.

        An array that is compressed or joins several files is first copied to scratch space.

        >>> import outsize as oz
        >>> oz.DiskArray.from_numpy([1, 2**40]).to_memmap()
        memmap([            1, 1099511627776])
        """
        self._require_numbers()
        source = self._checked()
        mapped: Any = source.memmap()
        if mapped is None:
            mapped = _scratch_copy(source).memmap()  # the map outlives the file's name
        return mapped

    def update_(self, value: Any) -> "DiskArray":
        """Give this array the contents of ``value``, at once and whole, and return it.

        Arrays made from it earlier keep their meaning, and a file that `open` opened is left as it is.

        >>> import outsize as oz
        >>> x = oz.DiskArray.from_numpy([1.0, 2.0])
        >>> before = x + 0
        >>> x.update_(x * 10).tolist(), before.tolist()
        ([10.0, 20.0], [1.0, 2.0])
        """
        if is_staging():
            raise UnsupportedError(
                "update_ cannot be called while JAX is tracing a function. Return the new value, "
                "and update the array outside."
            )
        if np.shape(value) != self.shape:
            raise ArgumentError(
                f"update_ was given a value of shape {np.shape(value)} for an array of shape {self.shape}. "
                "Reshape or broadcast it first."
            )
        new: Any = value if isinstance(value, DiskArray) else DiskArray.from_numpy(value)
        if new.dtype != self.dtype:
            if not _fits(new, self.dtype):
                raise ArgumentError(
                    f"update_ would narrow a value of {new.dtype} to the array's {self.dtype}. "
                    "Convert it with astype first."
                )
            new = new.astype(self.dtype)
        source, self._current = new._stored(), new._current
        if self._current.aval.weak_type:
            self._current = LazyValue(self._current.aval.update(weak_type=False), _exposed(source))
        return self

    def block_until_ready(self) -> "DiskArray":
        """Compute and store the array if it is lazy, and return it.

        >>> import outsize as oz
        >>> "not computed" in repr((oz.DiskArray.from_numpy([1.0]) + 1).block_until_ready())
        False
        """
        self._stored()
        return self

    def copy_to_host_async(self) -> None:
        """What ``jax.device_get`` calls. The array is stored, and stays on disk."""
        self._stored()

    def _require_numbers(self) -> None:
        if not isinstance(self.dtype, np.dtype):
            raise ArgumentError(f"NumPy cannot hold {self.dtype}. Convert with jax.random.key_data first.")

    def _require_room(self, itemsize: int) -> None:
        nbytes, budget = self.size * itemsize, settings.current().budget
        if nbytes > budget:
            raise BudgetError(
                f"Loading {self!r} takes {format_bytes(nbytes)}, and the budget is {format_bytes(budget)}. "
                "Map it with to_memmap(), take a slice, or raise the budget."
            )

    def __array__(self, dtype: Any = None, context: None = None, copy: bool | None = None) -> np.ndarray:
        self._require_numbers()
        if copy is False:
            raise ArgumentError("A DiskArray becomes a NumPy array only by a copy. Map it with to_memmap().")
        self._require_room(max(self._current.aval.dtype.itemsize, np.dtype(dtype or bool).itemsize))
        source = self._checked()
        array = read_block(source, [0] * self.ndim, self.shape)
        return array if dtype is None else array.astype(dtype, copy=False)

    @property
    def __array_namespace__(self) -> Any:  # type: ignore[override]
        """xarray looks for this in whatever it is given to hold, which is the moment to prepare it for us."""
        if "xarray" in sys.modules:
            importlib.import_module("outsize.labelled")
        return super().__array_namespace__

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if not is_staging() and any(map(is_mask, parts)):
            return self._select(index)
        with switched_on():
            return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise ArgumentError("A 0-d array has nothing to iterate over. Read it with item().")
        return map(functools.partial(_row, self), range(len(self)))

    @property
    def at(self) -> Any:
        """Indexed updates, as in ``x.at[0].set(1)``."""
        return Indexer(super().at, from_reader)

    @staticmethod
    def _mode() -> Any:
        """For the methods of pytrees such as `ScaledArray`, whose leaves may be on disk."""
        return switched_on()

    def __copy__(self) -> "DiskArray":
        return DiskArray._of(self._current)

    def __deepcopy__(self, memo: Any) -> "DiskArray":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """An opened file is pickled by name. Scratch files go with their arrays, so those go by value."""
        source, dtype = self._stored(), self._current.aval.dtype
        if isinstance(source, ScratchArray):
            return _unpickled, (np.asarray(source.memmap()), dtype)
        return DiskArray, (source, dtype)

    def _facts(self) -> dict[str, str]:
        source = self._current.source
        return {
            "shape": str(self.shape),
            "dtype": self.dtype.name,
            "size": format_bytes(self.size * self._current.aval.dtype.itemsize),
            "place": "not computed yet" if source is None else source.name,
        }

    def __repr__(self) -> str:
        _, dtype, size, place = self._facts().values()
        return f"DiskArray({dtype}[{','.join(map(str, self.shape))}], {size}, {place})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{k}</th><td>{html.escape(v)}</td></tr>" for k, v in self._facts().items())
        return f"<table><caption>DiskArray</caption>{rows}</table>{self._preview()}"

    def _preview(self) -> str:
        """The values of a small array for a notebook, unless they have yet to be computed."""
        source = self._current.source
        if source is None or self.size > _MOST_SHOWN or not isinstance(self.dtype, np.dtype):
            return ""
        try:
            shown = str(read_block(self._checked(), [0] * self.ndim, self.shape))
        except OutsizeError as error:
            shown = str(error)
        return f"<pre>{html.escape(shown)}</pre>"

    def _origin_msg(self) -> str:
        """What JAX adds when a function needs the elements in order to trace."""
        return (
            "\nThis value is a DiskArray. Load it with oz.materialize, or use oz.dynamic for a result whose "
            "size depends on the data."
        )

    def full_lower(self) -> Any:
        """JAX calls this, among other times, just before it would run an operation by itself."""
        if not is_off():
            return self
        raise ModeError(
            f"JAX was given {self!r}, and plain JAX takes DiskArrays only under a memory budget. Call "
            'oz.set_memory_budget("1GB") in this thread, use `with oz.memory_budget("1GB"):`, or wrap the '
            "function in oz.jit."
        )


def from_reader(reader: object) -> DiskArray:
    """Return the values that slicing another library's array gives, without loading them."""
    return DiskArray(open_source(reader, decode=False))


add_array_methods(DiskArray, from_reader)


@functools.lru_cache(maxsize=256)
def _narrowed(aval: Any, dtype: Any) -> Any:
    return aval.update(dtype=dtype)


def _fits(array: Any, dtype: Any) -> bool:
    """Whether converting to ``dtype`` does no more than round."""
    if jnp.promote_types(array.dtype, dtype) != dtype:
        return False
    if not (array.size and jnp.issubdtype(array.dtype, jnp.integer)):
        return True
    # JAX promotes any integer to any float, and uint32 to int32 while x64 is off.
    room: Any = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    least, most, own = float(room.min), float(room.max), jnp.iinfo(array.dtype)
    if least <= own.min and own.max <= most:
        return True
    return least <= int(array.min()) and int(array.max()) <= most


def _exposed(source: Source) -> Source:
    if isinstance(source, ScratchArray):
        source.is_exposed = True
    return source


def _scratch_copy(source: Source) -> ScratchArray:
    current = settings.current()
    source.check()
    source.unpack(current.scratch)
    copy = current.scratch.create(source.shape, source.dtype)
    arrays.copy(source, copy, Machine(current.budget).results)
    return copy


def _unpickled(array: np.ndarray, dtype: Any) -> DiskArray:
    return DiskArray(_scratch_copy(MemorySource(array, "The pickled array")), dtype)


def is_mask(index: Any) -> bool:
    return isinstance(index, np.ndarray | jax.Array) and index.dtype == bool and index.ndim > 0


def _row(array: DiskArray, index: int) -> Any:
    with switched_on():  # a dynamic index, so that all rows share a plan
        return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)
