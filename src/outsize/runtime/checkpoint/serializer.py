"""Turning the state of a run into JSON that names files, and back."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from outsize.external.base import OPERATIONS, View
from outsize.ir.graph import DType
from outsize.runtime import arrays
from outsize.runtime.arrays import Stored
from outsize.runtime.checkpoint.directory import CheckpointDirectory, Record
from outsize.runtime.state import LoopState, PartialResult, StageState, TileState
from outsize.storage import DurableArray, MemorySink, MemorySource, Sink, Source
from outsize.storage.blocks import host_dtype

T = TypeVar("T")
_RECORDS = {kind.__name__: kind for kind in (LoopState, PartialResult, StageState, TileState)}


def _attach(table: dict[int, T], array: object, note: T) -> None:
    """Keep a note under an array's identity while it lives. JAX's arrays cannot key a weak dictionary."""
    table[id(array)] = note
    weakref.finalize(array, table.pop, id(array), None)


class Serializer:
    """Inputs and files are only named, views are described, and what is in memory is copied to a file."""

    def __init__(self, directory: CheckpointDirectory, inputs: Sequence[Stored], nbytes: int) -> None:
        self._directory, self._inputs = directory, inputs
        self._nbytes = nbytes  # what a copy may hold at a time
        self._input_numbers = {id(array): i for i, array in enumerate(inputs)}
        self._copies: dict[int, DurableArray] = {}
        self._views: dict[int, tuple[View, Sequence[Stored], str]] = {}
        self._restored: weakref.WeakValueDictionary[str, Stored | Sink] = weakref.WeakValueDictionary()

    def note_view(self, source: Source, view: View, operands: Sequence[Stored], dtype: DType) -> None:
        """Remember the arrays behind a view, so that a checkpoint can open it again."""
        _attach(self._views, source, (view, list(operands), str(host_dtype(dtype))))

    def encode(self, value: Any, files: list[DurableArray]) -> Any:
        """Return JSON for a tree of states, containers and arrays. Add the files it needs to ``files``."""
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Stored | Sink):
            return self._encode_array(value, files)
        if isinstance(value, View | TileState | StageState | LoopState):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]  # type: ignore[arg-type]
        else:
            parts = list(value.items() if isinstance(value, dict) else value)
        kind = value.name if isinstance(value, View) else type(value).__name__
        return {"kind": kind, "parts": [self.encode(part, files) for part in parts]}

    def _encode_array(self, array: Stored | Sink, files: list[DurableArray]) -> Record:
        if id(array) in self._input_numbers:
            return {"kind": "input", "parts": [self._input_numbers[id(array)]]}
        if id(array) in self._views:
            return {"kind": "view", "parts": [self.encode(part, files) for part in self._views[id(array)]]}
        file = (
            array if isinstance(array, DurableArray) and self._directory.holds(array) else self._copy(array)
        )
        files.append(file)
        entry = {"kind": "file", "name": file.file.path.name, "shape": file.shape, "dtype": str(file.dtype)}
        if isinstance(array, jax.Array):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            return entry | {"in": "device", "key": str(jax.random.key_impl(array)) if is_key else None}
        if isinstance(array, MemorySink | MemorySource):
            return entry | {"in": "sink" if isinstance(array, MemorySink) else "host"}
        return entry

    def _copy(self, array: Stored | Sink) -> DurableArray:
        file = self._copies.get(id(array))
        if file and not isinstance(array, MemorySink):
            return file
        # A sink is copied over its last copy. What an earlier record relies on gets the same bytes again.
        file = file or self._directory.create(array.shape, host_dtype(array.dtype))
        arrays.copy(arrays.readable(array) if isinstance(array, Sink) else array, file, self._nbytes)
        if id(array) not in self._copies:
            _attach(self._copies, array, file)
        return file

    def decode(self, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if entry["kind"] == "file":
            return self._decode_file(entry)
        parts = [self.decode(part) for part in entry["parts"]]
        match entry["kind"]:
            case "input":
                return self._inputs[parts[0]]
            case "view":
                view, operands, dtype = parts
                source = view.open([arrays.as_source(operand) for operand in operands], np.dtype(dtype))
                self.note_view(source, view, operands, np.dtype(dtype))
                return source
            case "list" | "tuple" | "dict":
                return {"list": list, "tuple": tuple, "dict": dict}[entry["kind"]](parts)
        return (_RECORDS | OPERATIONS)[entry["kind"]](*parts)

    def _decode_file(self, entry: Record) -> Stored | Sink:
        file = self._directory.reopen(entry["name"], entry["shape"], np.dtype(entry["dtype"]))
        if "in" not in entry:
            return file
        array = self._restored.get(entry["name"])
        if array is None:
            array = self._restored[entry["name"]] = _loaded(file, entry)
            _attach(self._copies, array, file)
        return array


def _loaded(file: DurableArray, entry: Record) -> Stored | Sink:
    if entry["in"] == "device":
        with jax.enable_x64(True):  # an accumulator may be wider than the program's own values
            return arrays.load(
                file, jax.random.key(0, impl=entry["key"]).dtype if entry["key"] else file.dtype
            )
    sink = MemorySink(file.shape, file.dtype)
    file.read([0] * len(file.shape), sink.array)
    return sink if entry["in"] == "sink" else arrays.readable(sink)
