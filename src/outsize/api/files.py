"""Opening and saving arrays."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outsize.api import packing, templates, wrapped
from outsize.disk.array import DiskArray, from_reader
from outsize.disk.calls import BoundCall
from outsize.engine import settings
from outsize.engine.executable import Executable
from outsize.engine.options import CallOptions
from outsize.engine.outputs import Destination
from outsize.engine.placement import ResultRequest
from outsize.errors import StorageError
from outsize.ir.tracing import trace
from outsize.storage import Source, is_reader, open_source
from outsize.storage.boxes import count_bytes, is_numeric, native
from outsize.storage.contents import SPARSE
from outsize.storage.foreign import is_instance
from outsize.storage.urls import as_text, is_remote, without_query

_ENOUGH_TO_COPY = 2**28
_FOR_WRITING = 2**26


def open(
    source: Any,
    key: str | None = None,
    *,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    offset: int = 0,
    decode: bool = True,
    missing_chunks: str = "fill",
    like: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """A `DiskArray` on a file, of which only the header is read. The file is never written to.

    A container of several arrays gives a dict of them, and a file that `save` wrote gives its pytree.

    Args:
        source: A path or a URL; a list of them or a glob, to be joined; or any object with ``shape``,
            ``dtype`` and slicing, such as an array of h5py, Zarr, TensorStore, xarray, Dask or netCDF4.
        key: The array, group or field to open.
        dtype: For raw binary, the type of the elements.
        shape: For raw binary, the shape.
        offset: For raw binary, where the data starts.
        decode: Whether to apply ``scale_factor``, ``_FillValue`` and the like, as xarray does.
        missing_chunks: ``"error"`` makes an absent Zarr chunk an error instead of the fill value.
        like: A pytree, such as an optax state or an Equinox module, whose classes the result takes. Its
            arrays may be ``jax.ShapeDtypeStruct``s. Its typed keys and Python numbers come back as such.
        storage_options: How to reach a URL, as in xarray and pandas: ``{"anon": True}`` for a public bucket,
            or ``{"endpoint_url": ...}`` for another service than Amazon's. They stay with the array.

    >>> import numpy as np, outsize as oz
    >>> np.save("ones.npy", np.ones((3, 4), np.float32))
    >>> oz.open("ones.npy").shape
    (3, 4)
    """
    options = {
        "dtype": dtype,
        "shape": shape,
        "offset": offset,
        "decode": decode,
        "missing_chunks": missing_chunks,
        "storage_options": storage_options,
    }
    sources = open_source(source, key, **options)  # type: ignore[arg-type]
    opened, leaves = wrapped.with_scaled(sources, key), jax.tree.leaves(sources)
    if like is not None:
        return templates.filled(like, opened, without_query(source) if is_remote(source) else str(source))
    if isinstance(opened, dict) and leaves and SPARSE in leaves[0].metadata:
        from outsize.api.sparse_files import with_matrices

        return with_matrices(opened, key, leaves[0].metadata[SPARSE])
    return opened


def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    chunks: Sequence[int] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Stream an array, or a pytree of them, to a file that appears whole or not at all.

    Args:
        path: Its suffix names the format: ``.npy``, ``.safetensors``, ``.zarr``, ``.h5`` or ``.hdf5``.
            A Dataset, DataArray or DataTree of xarray goes to ``.zarr`` or ``.nc``, with its labels.
        tree: Arrays of any kind, those of other libraries too. Each keeps its dtype, 64-bit ones too.
        chunks: The chunk shape, for Zarr and HDF5.
        overwrite: Whether an existing file may be replaced.
        storage_options: How to reach a URL, as for `open`.

    >>> import numpy as np, outsize as oz
    >>> oz.save("range.npy", np.arange(3))
    >>> np.load("range.npy").tolist()
    [0, 1, 2]
    """
    if not _keeps_labels(path := as_text(path), tree):
        file = {"chunks": chunks, "overwrite": overwrite, "storage_options": storage_options}
        return write(path, tree, lambda x: x, None, **file)
    from outsize.labelled import saving

    saving.save(path, saving.groups_of(tree), chunks=chunks, overwrite=overwrite)


def holds_labels(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in (".zarr", ".nc")


def _keeps_labels(path: object, tree: object) -> bool:
    if is_instance(tree, "xarray", "DataArray"):  # elsewhere, its values alone are saved
        return holds_labels(path) and not is_remote(path)
    is_labelled = is_instance(tree, "xarray", "Dataset") or is_instance(tree, "xarray", "DataTree")
    if is_labelled and not holds_labels(path):
        raise StorageError(f"{path} cannot hold coordinates and attributes. Save to .zarr or .nc.")
    return is_labelled


def write(
    path: Any, tree: Any, convert: Callable[[Any], Any], options: CallOptions | None, **file: Any
) -> None:
    """Save ``convert`` of each leaf. Without ``options``, take as much of the budget as a copy gains from."""
    tree = templates.storable(wrapped.unpadded(tree))
    structure: Any
    named, structure = jax.tree.flatten_with_path(tree)
    leaves = [_as_array(leaf, jax.tree_util.keystr(name), path) for name, leaf in named]
    if not leaves:
        raise StorageError(f"There are no arrays to save to {path}. Give the path first, then the arrays.")
    types = [jax.ShapeDtypeStruct(leaf.shape, stored_dtype(leaf)) for leaf in leaves]
    if options is None:
        is_rechunked = file.get("chunks") is not None  # which takes fewer passes with more memory
        options = CallOptions.within(
            None if is_rechunked else min(settings.current().budget, _useful_budget(leaves))
        )
    with jax.enable_x64(True):
        program = trace(lambda arrays: [convert(array) for array in arrays], types)
        stored = structure.unflatten(program.jaxpr.out_avals)
        metadata = wrapped.scaled_metadata(stored)
        destination = Destination(path, structure, range(len(leaves)), metadata=metadata, **file)
        program = packing.with_packed_results(program, frozenset(wrapped.four_bit_leaves(stored)))
        BoundCall(Executable(program.jaxpr), leaves, ResultRequest([destination] * len(leaves))).run(options)


def _useful_budget(leaves: Sequence[Any]) -> int:
    """Return enough memory to decode one chunk of a source while another is written, if that is much."""

    def for_one_chunk(source: Source) -> int:
        return source.layout.workspace + 2 * count_bytes(source.layout.chunks or (), source.dtype)

    needs = (for_one_chunk(leaf._stored()) for leaf in leaves if isinstance(leaf, DiskArray))
    return max(_ENOUGH_TO_COPY, _FOR_WRITING + 2 * max(needs, default=0))


def stored_dtype(array: Any) -> Any:
    """An array's own dtype, which with x64 off may be wider than JAX's."""
    if not isinstance(array.dtype, np.dtype):
        return array.dtype
    return array._stored().dtype if isinstance(array, DiskArray) else native(array.dtype)


def _as_array(leaf: Any, name: str, path: Any) -> Any:
    if is_reader(leaf) or isinstance(leaf, np.ma.MaskedArray):
        return from_reader(leaf)
    array = leaf if isinstance(leaf, jax.Array | np.ndarray) else np.asarray(leaf)
    if not (isinstance(array.dtype, np.dtype) and is_numeric(array.dtype)):
        raise StorageError(f"tree{name} is not an array of numbers, so {path} cannot hold it. Convert it.")
    return array
