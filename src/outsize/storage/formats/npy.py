"""NumPy's .npy format, versions 1 to 3."""

import ast
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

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
    parsing,
    require_numeric,
)
from outsize.storage.files import File
from outsize.storage.raw import Placement, RawSink, RawSource

MAGIC = b"\x93NUMPY"
MAX_HEADER = 256 * 1024


def parse_header(read: Callable[[int, int], bytes], name: str) -> Placement:
    """Where the array lies, given a function from an offset and a length to bytes."""
    lead = read(0, 12)
    if not lead.startswith(MAGIC) or len(lead) < 12:
        raise damaged(name, "it does not start with a whole .npy header")
    if lead[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise StorageError(f"{name} is in .npy version {lead[6]}.{lead[7]}. Save it in version 1, 2 or 3.")
    first = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:first], "little")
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
            dtype, shape, fortran = descr_to_dtype(header["descr"]), header["shape"], header["fortran_order"]
    except Exception as error:  # the parser reports too deep a nesting as a MemoryError, among others
        raise damaged(name, f"its header cannot be understood ({str(error)[:80]})") from error
    if not isinstance(fortran, bool):
        raise damaged(name, "its fortran_order is neither True nor False")
    if dtype.hasobject:
        raise NotNumeric(
            f"{name} holds pickled Python objects, which are never loaded. Save it with a numeric dtype."
        )
    shape = checked_shape(shape, dtype.itemsize, name)
    strides = boxes.c_strides(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    return Placement(first + length, shape, dtype, strides or boxes.c_strides(shape, dtype.itemsize))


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


def open_array(file: File, placement: Placement, name: str) -> Source:
    if placement.dtype.kind == "V" and placement.dtype.itemsize in (1, 2):
        raise NotNumeric(
            f"{name} holds {placement.dtype}: .npy does not record bfloat16 or float8. Open it as raw binary, "
            f"with dtype=, shape={placement.shape} and offset={placement.offset}."
        )
    require_numeric(placement.dtype, name)
    checked_shape(placement.shape, placement.dtype.itemsize, name)
    return RawSource(file, placement, name)


def read_contents(file: File, options: Options) -> Contents:
    whole = parse_header(file.read, str(file.path))
    with parsing(file.path):
        return Contents(
            {
                key: functools.partial(open_array, file, placement, describe(file.path, key))
                for key, placement in fields(whole)
            }
        )


def can_name(dtype: np.dtype) -> bool:
    return boxes.is_numeric(dtype) and not boxes.is_extension(dtype)


def make_header(shape: Shape, dtype: np.dtype) -> bytes:
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(text) + 11) % boxes.ALIGNMENT) + b"\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text


def create(path: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> list[Sink]:
    [spec] = specs.values()
    header = make_header(spec.shape, spec.dtype)
    placement = Placement.dense(len(header), spec.shape, spec.dtype)
    return [RawSink(File.create(path, header, placement.end), placement)]
