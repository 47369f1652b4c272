"""What the readers of all formats share: a file's table of contents, and limits on what it may claim."""

import contextlib
import functools
import importlib
import itertools
import json
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from outsize.errors import OutsizeError, StorageError
from outsize.storage.base import Source
from outsize.storage.boxes import Shape, is_numeric
from outsize.storage.files import let_clock_tick

SPARSE = "outsize.sparse"  # in what readers give as metadata: the format and shape of each sparse matrix
MAX_RANK = 32
MAX_BYTES = 2**60
MAX_DEPTH = 100
MAX_MEMBERS = 1_000_000  # of one group, at all depths
MAX_JSON = 100_000_000  # the limit of the safetensors format


class LeftOut(StorageError):
    """An array that cannot be opened. The others in its file still open, with a warning."""


class NotNumeric(LeftOut):
    """An array that JAX has no dtype for."""


@dataclass
class Options:
    """What one call of `open_source` asks for."""

    key: str | None = None  # if it names an array, a reader may leave the others out
    decode: bool = True
    missing_chunks: str = "fill"

    @functools.cached_property
    def moment(self) -> int:
        """The time of opening, in nanoseconds. Whatever is written afterwards is stamped later."""
        now = time.time_ns()
        let_clock_tick(now / 1e9)
        return now


@dataclass(frozen=True)
class Labels:
    """What a file says of an array besides its values. Files are joined by these."""

    dims: tuple[str | None, ...] = ()  # the name of each axis, if it has one
    shape: Shape = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    unlimited: Collection[str | None] = ()  # the dimensions that may grow
    load: Callable[[], np.ndarray] | None = None  # reads the values of an array of text or of dates

    def length(self, dim: str | None) -> int | None:
        return dict(zip(self.dims, self.shape)).get(dim)


@dataclass
class Contents:
    """How to open each array of a file. The key of a file's one nameless array is None."""

    arrays: Mapping[Any, Callable[[], Source]]
    metadata: dict[str, str] = field(default_factory=dict)
    labels: Mapping[Any, Callable[[], Labels]] = field(default_factory=dict)
    coordinates: Mapping[str, Callable[[], Source]] = field(default_factory=dict)  # of a nameless array
    is_one_image: bool = False  # then several files are stacked, not joined along their rows
    is_shard: bool = False  # then files without a key in common are one checkpoint

    def open(self, key: str | None) -> Source:
        array = self.arrays[key]()
        array.metadata = self.metadata
        return array


@dataclass(frozen=True)
class Spec:
    """An array to be written."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape | None = None


def refuse(error: StorageError) -> Source:
    """Stand in `Contents.arrays` for a member that cannot be opened."""
    raise error


def describe(file: object, key: str | None) -> str:
    return str(file) if key is None else f"{file}[{key!r}]"


def damaged(name: object, cause: object) -> StorageError:
    return StorageError(f"{name} is damaged: {str(cause).rstrip('.')}. Copy or write it again.")


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Blame the file for whatever a library raises on reading it."""
    try:
        yield
    except (OutsizeError, MemoryError):
        raise
    except Exception as error:
        raise damaged(name, str(error) or type(error).__name__) from error


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 0)


def checked_shape(shape: Any, itemsize: int, name: str) -> Shape:
    if not isinstance(shape, list | tuple) or not all(map(is_count, shape)):
        raise damaged(name, f"{str(shape)[:80]} is not a shape")
    if len(shape) > MAX_RANK:
        raise damaged(name, f"it claims {len(shape)} axes, and the limit is {MAX_RANK}")
    if math.prod(max(int(n), 1) for n in shape) * max(itemsize, 1) > MAX_BYTES:
        raise damaged(name, "it claims a size over the limit of 1 EiB")
    return tuple(map(int, shape))


def require_numeric(dtype: np.dtype, name: str) -> None:
    if not is_numeric(dtype):
        raise NotNumeric(f"{name} holds {str(dtype)[:80]}, which JAX cannot compute on. Store it as numbers.")


def parse_json(text: bytes | str, name: object) -> dict[str, Any]:
    """A JSON object without repeated keys."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise damaged(name, "its header repeats a key")
        return result

    try:
        value = json.loads(text if isinstance(text, str) else text.decode(), object_pairs_hook=unique)
    except RecursionError:
        raise damaged(name, "its header is nested too deeply") from None
    except ValueError as error:
        raise damaged(name, f"its header is not JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(name, "its header is not a JSON object")
    return value


def check_path_keys(keys: Collection[str], reserved: Collection[str] = ()) -> None:
    """Refuse keys that would not each be an array of its own, inside the output, when "/" makes groups."""
    for key in keys:
        parts = key.split("/")
        if any(
            part in ("", ".", "..", *reserved) or "\\" in part or not part.isprintable() for part in parts
        ):
            raise StorageError(
                f"The key {key!r} cannot name an array in a group. Rename it, or use .safetensors."
            )
        for group in itertools.accumulate(parts[:-1], "{}/{}".format):
            if group in keys:
                raise StorageError(f"{group!r} would be both an array and the group of {key!r}. Rename one.")


def text_items(attributes: Any) -> dict[str, str]:
    return {key: value for key, value in attributes.items() if isinstance(value, str)}


def optional(module: str, purpose: str, packages: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise StorageError(
            f"{purpose} needs {library}, which is not available. Run: pip install {packages or library}"
        ) from error
