"""Outputs, which appear whole or not at all."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, trees
from outsize.storage.base import Sink, Source
from outsize.storage.contents import Spec
from outsize.storage.files import PathLike, require_space, resolve, writing
from outsize.storage.folders import PARTIAL, LockedFolder, move_into_place
from outsize.storage.formats import npy, safetensors
from outsize.storage.opening import open_source

_FORMATS: dict[str, ModuleType] = {".npy": npy, ".safetensors": safetensors}


class Output:
    def __init__(
        self,
        path: PathLike,
        tree_of_specs: Any,
        *,
        chunks: Any = None,
        overwrite: bool = False,
        metadata: dict[str, str] | None = None,
    ) -> None:
        self.path, self._overwrite = resolve(path), overwrite
        self._format = _FORMATS.get(Path(path).suffix.lower())
        if self._format is None:
            raise StorageError(f"The suffix of {path} names no format. Use one of {', '.join(_FORMATS)}.")
        leaves, structure = trees.flatten(tree_of_specs)
        self._specs = {k: Spec(tuple(map(int, v.shape)), np.dtype(v.dtype)) for k, v in leaves.items()}
        if not all(self._format.can_name(spec.dtype) for spec in self._specs.values()):
            raise StorageError(f"{path} cannot hold that dtype. Use .safetensors.")
        if os.path.lexists(self.path) and not overwrite:
            raise StorageError(f"{path} exists. Pass overwrite=True to replace it.")
        self._nbytes = sum(boxes.count_bytes(spec.shape, spec.dtype) for spec in self._specs.values())
        require_space(self.path, self._nbytes)
        with writing(self.path, self._nbytes):
            self._folder = LockedFolder(self.path.parent, PARTIAL)
        self.sinks: list[Sink] = self._format.create(
            self._folder.path / "draft", self._specs, {**(metadata or {}), trees.STRUCTURE: structure}
        )

    def publish(self) -> list[Source]:
        with writing(self.path, self._nbytes):
            move_into_place(self._folder.path / "draft", self.path, overwrite=self._overwrite)
        self._folder.remove()
        return [open_source(self.path, None if self._format is npy else key) for key in self._specs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder.remove()
