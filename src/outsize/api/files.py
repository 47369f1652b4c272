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

    Joining. A list keeps its order, and is joined even if its times overlap. Only one dimension is joined,
    and the files must have it. Each file is decoded by itself, so with ``decode=False`` different packing is
    an error. Other ``units`` that differ give a warning. A variable that lacks the joined dimension appears
    once; if it differs between files, or is a time in months or years that would need converting, it is left
    out with a warning, and asking for it by key is an error. A pattern of single TIFF images is stacked.

    Other libraries' arrays. Their ``chunks``, if any, name the blocks that are cheap to read. One thread at a
    time slices them. Masked values become NaN, and are an error in integers that have no fill value. Their
    library's own memory is outside the budget, and a change to them is not noticed unless they are a local
    file. Dask computes a chunk that is too large for the budget once for each slice of it.

    Decoding. Zarr's own ``fill_value`` marks missing values only in a v2 array that names its dimensions. A
    NetCDF-4 variable that covers only part of an unlimited dimension has the length that was written. A file
    with a header opens by it, and a ``dtype`` or ``shape`` that contradicts it is an error unless ``offset``
    skips it. With ``like``, arrays are matched by name, and functions come from the template.

    Damage. The CRC of an uncompressed ``.npz`` is not checked, since that would read it whole. A missing or
    short source of a virtual HDF5 dataset is an error, though the datasets in sources that a ``%b`` pattern
    names are not checked. On Linux, a process that would write to your own local file waits for the tiles in
    use; elsewhere, truncating a file during a call may end the process, as with ``np.memmap``.

    A header is refused beyond 32 axes, 1 EiB, 100 levels of nesting, a million members, 256 KiB for ``.npy``
    or 100 MB of JSON. A request that fails is tried 7 more times, and one that stays silent 3 more.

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

    It is written in a hidden ``.outsize-partial-*`` folder beside ``path``, which the host's next save there
    removes if the process was killed. A replaced file keeps its permissions, and arrays that were opened from
    it become errors. A folder is replaced only if it is a Zarr store or empty. In a bucket, ``overwrite``
    only clears the chunks of a killed save. Of a call's several outputs, all are new or none, unless it
    crashes between two renames.

    Each leaf is stored under its path in the tree, joined with ``/``, and a lone array in safetensors or HDF5
    as ``data``. Named tuples and other classes come back as dicts, unless `open` is given ``like``. An open
    array of h5py or Zarr is saved as slicing gives it; pass it through `open` to decode it. Zarr is
    compressed with zstd and has a checksum, and zarr-python cannot read its bfloat16 or float8.

    The metadata entry ``outsize.tree`` holds the nesting, ``outsize.scaled`` the layout of each
    `ScaledArray`, and ``outsize.variable`` the name of a DataArray. The first two are JSON at version 1. With
    four-bit data or E8M0 scales the second is at version 2, which Outsize 0.1.0 cannot open: four-bit data is
    then uint8, two elements to a byte along the last axis with the first in the low bits, and its entry has
    ``"packed": {"dtype": "int4", "padding": 0}``, where ``padding`` is 1 if a row ends in half a byte.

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
