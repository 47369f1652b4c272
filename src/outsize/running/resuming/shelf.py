"""Turning the arrays of a run into entries of a record, and back."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from outsize.running import arrays
from outsize.running.arrays import Stored
from outsize.running.resuming.journal import Journal
from outsize.storage import DurableArray, MemorySink, MemorySource, Source, views

Entry = dict[str, Any]


class Shelf:
    """Inputs and files are only named, views are described, and what is in memory is copied to a file."""

    def __init__(self, journal: Journal, inputs: Sequence[Stored], nbytes: int) -> None:
        self._journal, self._inputs = journal, inputs
        self._nbytes = nbytes  # what a copy may hold at a time
        self._input_numbers = {id(array): i for i, array in enumerate(inputs)}
        # Both by identity, and only while the array lives.
        self._copies: dict[int, DurableArray] = {}
        self._reshaped: dict[int, Stored] = {}
        self._restored: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    @staticmethod
    def _attach(table: dict[int, Any], array: Any, note: Any) -> None:
        table[id(array)] = note
        weakref.finalize(array, table.pop, id(array), None)

    def note_reshaped(self, view: Source, original: Stored) -> None:
        """Such a view does not tell what it shows."""
        self._attach(self._reshaped, view, original)

    def put(self, array: Any, files: list[DurableArray]) -> Entry | None:
        """The entry for an array or a sink. Adds the files that it needs to ``files``."""
        if array is None:
            return None
        if id(array) in self._input_numbers:
            return {"kind": "input", "number": self._input_numbers[id(array)]}
        if id(array) in self._reshaped:
            return {
                "kind": "reshaped",
                "of": self.put(self._reshaped[id(array)], files),
                "shape": array.shape,
            }
        if isinstance(array, views.Row):
            return {"kind": "row", "of": self.put(array.parts[0], files), "index": array.index}
        if isinstance(array, views.Concatenation):
            parts = [self.put(part, files) for part in array.parts]
            return {"kind": "joined", "parts": parts, "axis": array.axis, "dtype": str(array.dtype)}
        file = array if self._journal.holds(array) else self._copy(array)
        files.append(file)
        entry = {"kind": "file", "name": file.file.path.name, "shape": file.shape, "dtype": str(file.dtype)}
        if isinstance(array, jax.Array):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            return entry | {"kind": "device", "key": str(jax.random.key_impl(array)) if is_key else None}
        if isinstance(array, MemorySink | MemorySource):
            return entry | {"kind": "sink" if isinstance(array, MemorySink) else "host"}
        return entry

    def _copy(self, array: Any) -> DurableArray:
        file = self._copies.get(id(array))
        if file and not isinstance(array, MemorySink):
            return file
        # A sink is copied over its last copy. What an earlier record relies on gets the same bytes again.
        file = file or self._journal.create(array.shape, arrays.host_dtype(array.dtype))
        arrays.copy(
            MemorySource(array.array, "") if isinstance(array, MemorySink) else array, file, self._nbytes
        )
        if id(array) not in self._copies:
            self._attach(self._copies, array, file)
        return file

    def get(self, entry: Entry | None) -> Any:
        if entry is None:
            return None
        match entry["kind"]:
            case "input":
                return self._inputs[entry["number"]]
            case "reshaped":
                original = self.get(entry["of"])
                view = views.reshaped(arrays.as_source(original), tuple(entry["shape"]))
                self.note_reshaped(view, original)
                return view
            case "row":
                return views.Row(self.get(entry["of"]), entry["index"])
            case "joined":
                parts = [self.get(part) for part in entry["parts"]]
                return views.Concatenation(parts, entry["axis"], np.dtype(entry["dtype"]))
        file = self._journal.reopen(entry["name"], entry["shape"], np.dtype(entry["dtype"]))
        if entry["kind"] == "file":
            return file
        array = self._restored.get(entry["name"])
        if array is None:
            array = self._restored[entry["name"]] = _loaded(file, entry)
            self._attach(self._copies, array, file)
        return array


def _loaded(file: DurableArray, entry: Entry) -> Any:
    if entry["kind"] == "device":
        with jax.enable_x64(True):  # a total may be wider than the program's own values
            return arrays.load(
                file, jax.random.key(0, impl=entry["key"]).dtype if entry["key"] else file.dtype
            )
    sink = MemorySink(file.shape, file.dtype)
    file.read([0] * len(file.shape), sink.array)
    return sink if entry["kind"] == "sink" else MemorySource(sink.array, "An intermediate")
