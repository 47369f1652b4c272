"""From what a user hands to ``oz.open`` to sources."""

from typing import Any

from outsize.errors import StorageError
from outsize.storage import trees
from outsize.storage.base import Source
from outsize.storage.contents import Contents, Options
from outsize.storage.files import File, resolve
from outsize.storage.formats import npy, safetensors


def read_contents(source: Any, options: Options) -> Contents:
    file = File.snapshot(resolve(source))
    lead = file.read(0, 9)
    if lead.startswith(npy.MAGIC):
        return npy.read_contents(file, options)
    if lead[8:] == b"{":
        return safetensors.read_contents(file, options)
    raise StorageError(f"{file.path} is empty or in no known format.")


def open_source(source: Any, key: str | None = None, **options: Any) -> Any:
    contents = read_contents(source, Options())
    metadata = dict(contents.metadata)
    structure = metadata.pop(trees.STRUCTURE, None)

    def leaf(key: str | None) -> Source:
        if key not in contents.arrays:
            raise StorageError(f"{source} has no array {key!r}. Its keys are {list(contents.arrays)}.")
        array = contents.arrays[key]()
        array.metadata = metadata
        return array

    if key is not None or None in contents.arrays:
        return leaf(key)
    if structure:
        return trees.unflatten(structure, leaf, str(source))
    return {key: leaf(key) for key in contents.arrays}


def read_metadata(source: Any) -> dict[str, str]:
    metadata = source.metadata if isinstance(source, Source) else read_contents(source, Options()).metadata
    return {key: value for key, value in metadata.items() if key != trees.STRUCTURE}
