"""NumPy's .npy format, versions 1 to 3."""

import ast
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Sink, Source
from outsize.storage.boxes import Shape
from outsize.storage.contents import (
    Contents,
    NotNumeric,
    Options,
    Spec,
    checked_shape,
    damaged,
    describe,
    is_count,
    require_numeric,
)
from outsize.storage.files import File
from outsize.storage.formats import NPY_MAGIC
from outsize.storage.raw import Placement, RawSink
from outsize.storage.remote.ranges import AnyFile, plain_source

MAX_HEADER = 256 * 1024


def header_length(lead: bytes) -> int:
    """Return where the values start, from the first 12 bytes of a file."""
    first = 10 if lead[6:7] == b"\1" else 12
    return first + int.from_bytes(lead[8:first], "little")


def parse_header(read: Callable[[int, int], bytes], name: str) -> Placement:
    """Where the array lies, given a function from an offset and a length to bytes."""
    lead = read(0, 12)
    if not lead.startswith(NPY_MAGIC) or len(lead) < 12:
        raise damaged(name, "it does not start with a whole .npy header")
    if lead[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise StorageError(f"{name} is in .npy version {lead[6]}.{lead[7]}. Save it in version 1, 2 or 3.")
    first = 10 if lead[6] == 1 else 12
    length = header_length(lead) - first
    if length > MAX_HEADER:
        raise damaged(name, f"it claims a header of {length} bytes, and the limit is {MAX_HEADER}")
    text = read(first, length)
    if len(text) < length:
        raise damaged(name, "it is truncated inside its header")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the escapes and type codes of old files
            # Python 2 wrote long integers as 3L.
            literal = re.sub(r"(?<=\d)L(?=\s*[,)])", "", text.decode("utf-8" if lead[6] == 3 else "latin-1"))
            header = ast.literal_eval(literal.strip())
            is_float8 = header["descr"] in ("<f1", "|f1")  # how one of them is saved
            descr: Any = "V1" if is_float8 else header["descr"]
            dtype, shape, fortran = descr_to_dtype(descr), header["shape"], header["fortran_order"]
    except Exception as error:  # the parser reports too deep a nesting as a MemoryError, among others
        raise damaged(name, f"its header cannot be understood ({str(error)[:80]})") from error
    if not isinstance(fortran, bool):
        raise damaged(name, "its fortran_order is neither True nor False")
    if dtype.hasobject:
        raise NotNumeric(
            f"{name} holds pickled Python objects, which are never loaded. Save it with a numeric dtype."
        )
    shape = checked_shape(shape, dtype.itemsize, name)
    if fortran:
        return Placement(first + length, shape, dtype, boxes.c_strides(shape[::-1], dtype.itemsize)[::-1])
    return Placement.dense(first + length, shape, dtype)


def fields(whole: Placement, key: str | None = None) -> Iterator[tuple[str | None, Placement]]:
    """The array under ``key``, or each field of a structured one under "key/field"."""
    if whole.dtype.fields is None:
        yield key, whole
        return
    for name in whole.dtype.names or ():
        dtype, offset = whole.dtype.fields[name][:2]
        strides = whole.strides + boxes.c_strides(dtype.shape, dtype.base.itemsize)
        field = Placement(whole.offset + offset, whole.shape + dtype.shape, dtype.base, strides)
        yield from fields(field, name if key is None else f"{key}/{name}")


def open_array(file: AnyFile, placement: Placement, name: str) -> Source:
    if placement.dtype in (np.dtype("V1"), np.dtype("V2")) and not boxes.is_extension(placement.dtype):
        raise NotNumeric(
            f"{name} holds {placement.dtype}: .npy does not record bfloat16 or float8. "
            f"Open it as raw binary, with dtype=, shape={placement.shape} and offset={placement.offset}."
        )
    require_numeric(placement.dtype, name)
    checked_shape(placement.shape, placement.dtype.itemsize, name)
    return plain_source(file, placement, name)


def _contents(file: AnyFile, whole: Placement) -> Contents:
    return Contents(
        {key: functools.partial(open_array, file, at, describe(file.path, key)) for key, at in fields(whole)}
    )


def read_contents(file: AnyFile, options: Options) -> Contents:
    return _contents(file, parse_header(file.read, str(file.path)))


def parse_dtype(dtype: Any) -> np.dtype:
    try:
        return np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise StorageError(f"dtype={dtype!r} is not a dtype. Give one such as 'float32' or '>i2'.") from error


def read_headerless(file: AnyFile, dtype: Any, shape: Any, offset: int) -> Contents:
    """Raw binary: the data of an .npy file in C order, with the header's facts given by the user."""
    dtype = parse_dtype(dtype)
    if dtype.names is None:
        require_numeric(dtype, str(file.path))
    if not is_count(offset) or offset > file.size:
        raise StorageError(f"offset={offset!r} must be from 0 to {file.size}, the size of {file.path}.")
    lengths = [-1] if shape is None else list(shape) if np.iterable(shape) else [shape]
    known = [n for n in lengths if n != -1]
    if not all(map(is_count, known)) or len(known) < len(lengths) - 1:
        raise StorageError(f"shape={shape!r} must be lengths, of which at most one is -1.")
    if len(known) < len(lengths):
        unit, available = boxes.count_bytes([int(n) for n in known], dtype), file.size - offset
        if unit == 0 or available % unit:
            raise StorageError(
                f"The {available} bytes of {file.path} after offset {offset} are not a whole number of "
                f"{unit}-byte items. Check dtype, shape and offset."
            )
        lengths[lengths.index(-1)] = available // unit
    return _contents(
        file, Placement.dense(int(offset), checked_shape(lengths, dtype.itemsize, str(file.path)), dtype)
    )


def can_name(dtype: np.dtype) -> bool:
    return boxes.is_numeric(dtype) and not boxes.is_extension(dtype)


def make_header(shape: Shape, dtype: np.dtype) -> bytes:
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(text) + 11) % boxes.ALIGNMENT) + b"\n"
    return NPY_MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text


def create(path: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> list[Sink]:
    [spec] = specs.values()
    header = make_header(spec.shape, spec.dtype)
    placement = Placement.dense(len(header), spec.shape, spec.dtype)
    return [RawSink(File.create(path, header, placement.end), placement)]
