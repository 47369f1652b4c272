"""The safetensors format, and checkpoints that are sharded over several such files."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Sink, Source
from outsize.storage.chunked import StreamSource
from outsize.storage.contents import (
    MAX_JSON,
    Contents,
    LeftOut,
    NotNumeric,
    Options,
    Spec,
    checked_shape,
    damaged,
    describe,
    is_count,
    parse_json,
    text_items,
)
from outsize.storage.files import File, is_stray, resolve
from outsize.storage.raw import Placement, RawSink
from outsize.storage.remote.ranges import AnyFile, plain_source

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_METADATA = "__metadata__"


def read_contents(file: AnyFile, options: Options) -> Contents:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_JSON:
        raise damaged(file.path, f"it claims a header of {length} bytes, and the limit is {MAX_JSON}")
    if 8 + length > file.size:
        raise damaged(file.path, "it is truncated inside its header")
    header = parse_json(file.read(8, length), file.path)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise damaged(file.path, "its metadata is not a JSON object")
    _check_offsets(header, file, 8 + length)
    arrays = {
        key: functools.partial(_open_tensor, file, 8 + length, entry, describe(file.path, key))
        for key, entry in header.items()
    }
    return Contents(arrays, text_items(metadata), is_shard=True)


def _check_offsets(header: dict[str, Any], file: AnyFile, data_start: int) -> None:
    """The tensors must cover the data exactly, as the format demands: it has no other checksum."""
    for key, entry in header.items():
        match entry:
            case {"dtype": str(), "shape": _, "data_offsets": [_, _] as ends} if all(map(is_count, ends)):
                pass
            case _:
                raise damaged(describe(file.path, key), "it lacks a dtype, a shape or two offsets")
    end = 0
    for low, high in sorted(entry["data_offsets"] for entry in header.values()):
        if low != end or high < low:
            raise damaged(file.path, "its tensors overlap or leave gaps")
        end = high
    if data_start + end != file.size:
        cause = "is truncated" if data_start + end > file.size else "has bytes left over"
        raise damaged(file.path, f"it {cause}, with {file.size} bytes where {data_start + end} are described")


def _open_tensor(file: AnyFile, data_start: int, entry: dict[str, Any], name: str) -> Source:
    code, (low, high) = entry["dtype"], entry["data_offsets"]
    if code == "F4":
        if not isinstance(file, File):
            raise LeftOut(f"{name} holds 4-bit floats, which are not read by URL. Download the file first.")
        shape = checked_shape(entry["shape"], 1, name)
        if math.prod(shape) != 2 * (high - low):
            raise damaged(name, f"shape {shape} of F4 does not take {high - low} bytes")
        placement = Placement.dense(2 * (data_start + low), shape, np.dtype(ml_dtypes.float4_e2m1fn))
        return StreamSource(file, placement, functools.partial(_read_nibbles, file), name)
    if code not in DTYPES:
        raise NotNumeric(f"{name} has the dtype {code[:80]}, which cannot be read. Store it in another.")
    shape = checked_shape(entry["shape"], DTYPES[code].itemsize, name)
    if math.prod(shape) * DTYPES[code].itemsize != high - low:
        raise damaged(name, f"shape {shape} of {code} does not take {high - low} bytes")
    return plain_source(file, Placement.dense(data_start + low, shape, DTYPES[code]), name)


def _read_nibbles(file: AnyFile, first: int, count: int) -> np.ndarray:
    """Half bytes of the file, the low half first, each in a byte of its own."""
    pairs = np.frombuffer(file.read(first // 2, (first % 2 + count + 1) // 2), np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[first % 2 :]


def read_folder(folder: Path, options: Options) -> Contents | None:
    """The checkpoint in a folder: by its index, or else all its safetensors files. None if it has neither."""
    indexes, shards = (
        sorted(path for path in folder.glob(pattern) if not is_stray(path.name))
        for pattern in ("*.safetensors.index*.json", "*.safetensors")
    )
    if len(indexes) > 1:
        raise StorageError(f"{folder} holds several checkpoints. Open one of {[p.name for p in indexes]}.")
    if indexes:
        return read_index(indexes[0], options)
    parts = [read_contents(File.snapshot(resolve(shard)), options) for shard in shards]
    if len(parts) < 2:
        return parts[0] if parts else None
    arrays = {key: opener for part in parts for key, opener in part.arrays.items()}
    if len(arrays) < sum(len(part.arrays) for part in parts):
        raise StorageError(f"The files in {folder} repeat a key. Open one of {[p.name for p in shards]}.")
    return Contents(arrays)


def read_index(index: Path, options: Options) -> Contents:
    """A sharded checkpoint, from the JSON file that says which shard holds each tensor."""
    file = File.snapshot(index)
    if file.size > MAX_JSON:
        raise damaged(index, f"it has {file.size} bytes, and the limit for an index is {MAX_JSON}")
    shard_names = parse_json(file.read(0, file.size), index).get("weight_map")
    if not isinstance(shard_names, dict):
        raise StorageError(
            f"{index} has no weight_map, so it is not a checkpoint's index. Open an array file."
        )
    shards: dict[str, Contents] = {}
    arrays = {}
    for key, shard in shard_names.items():
        if (
            not isinstance(shard, str)
            or not shard.isprintable()
            or Path(shard).anchor
            or ".." in Path(shard).parts
        ):
            raise damaged(index, f"the shard {shard!r} is not a file in the checkpoint's folder")
        if shard not in shards:
            shards[shard] = read_contents(File.snapshot(resolve(index.parent / shard)), options)
        if key not in shards[shard].arrays:
            raise damaged(index, f"it puts {key!r} in {shard}, which lacks it")
        arrays[key] = shards[shard].arrays[key]
    return Contents(arrays)


def can_name(dtype: np.dtype) -> bool:
    return dtype in _CODES


def create(path: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> list[Sink]:
    if _METADATA in specs:
        raise StorageError(f"safetensors reserves the key {_METADATA!r}. Give that array another.")
    sizes = {key: boxes.count_bytes(spec.shape, spec.dtype) for key, spec in specs.items()}
    header: dict[str, Any] = {
        _METADATA: {"format": "pt"} | metadata
    }  # which transformers demands, and takes as is
    end = 0
    # Padding is forbidden, but this order aligns every tensor to its dtype and most to 64 bytes.
    for key in sorted(specs, key=lambda key: -math.gcd(sizes[key], boxes.ALIGNMENT)):
        spec, offsets = specs[key], [end, end + sizes[key]]
        header[key] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
        end += sizes[key]
    text = json.dumps({key: header[key] for key in (_METADATA, *specs) if key in header}).encode()
    text += b" " * (-(8 + len(text)) % boxes.ALIGNMENT)
    if len(text) > MAX_JSON:
        raise StorageError(f"A safetensors header may have {MAX_JSON} bytes. Save fewer arrays in one file.")
    start = 8 + len(text)
    file = File.create(path, len(text).to_bytes(8, "little") + text, start + end)
    return [
        RawSink(file, Placement.dense(start + header[key]["data_offsets"][0], spec.shape, spec.dtype))
        for key, spec in specs.items()
    ]
