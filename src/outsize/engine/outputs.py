"""The files that a call writes its results to."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax

from outsize.errors import StorageError
from outsize.ir.graph import Value
from outsize.ir.tracing import TreeDef
from outsize.storage import Output, Sink, Source, publish_together


class Destination:
    """A file that takes some of a call's results, in the shape of a pytree."""

    def __init__(self, path: Any, structure: TreeDef, positions: Sequence[int], **options: Any) -> None:
        self.path, self.structure, self.positions, self.options = path, structure, positions, options

    def open(self, results: Sequence[Value]) -> Output:
        specs = [jax.ShapeDtypeStruct(results[i].shape, results[i].dtype) for i in self.positions]
        if "overwrite" not in self.options and os.path.lexists(self.path):
            raise StorageError(
                f"{self.path} exists, and out_spaces replaces nothing. Delete it or choose another path; "
                'or send the result to "disk", and call oz.save with overwrite=True.'
            )
        return Output(self.path, self.structure.unflatten(specs), **self.options)


class OutputFiles(contextlib.ExitStack):
    """The files among a call's results, which appear together once all is computed."""

    def open(self, destinations: Sequence[Destination], results: Sequence[Value]) -> dict[int, Sink]:
        self._outputs = [(file, self.enter_context(file.open(results))) for file in destinations]
        return {i: sink for file, output in self._outputs for i, sink in zip(file.positions, output.sinks)}

    def publish(self) -> dict[int, Source]:
        """Put every file in place, or none, and return the array that each of their results became."""
        published = publish_together([output for _, output in self._outputs])
        positions = [i for file, _ in self._outputs for i in file.positions]
        return dict(zip(positions, itertools.chain.from_iterable(published), strict=True))
