"""The command line."""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.api import demo, files
from outsize.api.jit import jit
from outsize.engine import settings
from outsize.engine.options import CallOptions
from outsize.errors import OutsizeError, StorageError, format_bytes, format_table
from outsize.storage import Source, open_source, trees
from outsize.storage.boxes import is_numeric
from outsize.storage.opening import names_dimensions
from outsize.storage.urls import is_remote
from outsize.version import __version__


def _dtype(text: str) -> np.dtype:
    try:
        dtype = np.dtype(text)
    except TypeError:
        dtype = np.dtype(object)
    if not is_numeric(dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a numeric dtype, such as float32 or bfloat16")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


def _chunks(text: str) -> list[int]:
    try:
        return [int(length) for length in text.lower().replace("x", ",").strip("(),").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a chunk shape, such as 24,256,256") from None


def _size(text: str) -> int:
    try:
        return settings.parse_size(text, "value")
    except OutsizeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="outsize", description="JAX on arrays that do not fit.")
    parser.add_argument(
        "--version", action="version", version=f"outsize {__version__}, JAX {jax.__version__}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="list the arrays of a file")
    info.add_argument("path")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)

    convert = commands.add_parser("convert", help="copy arrays to another format, dtype or chunk shape")
    convert.add_argument("source")
    convert.add_argument("destination", help="its suffix names the format")
    convert.add_argument("--key", help="the array to convert; by default, all of them")
    convert.add_argument("--dtype", type=_dtype, help="the dtype to write")
    convert.add_argument("--chunks", type=_chunks, help="the chunk shape, such as 24,256,256")
    convert.add_argument("--budget", type=_size, help="the memory budget, such as 1GiB")
    convert.add_argument("--overwrite", action="store_true", help="replace the destination if it exists")
    convert.set_defaults(run=_convert)

    fit = commands.add_parser("demo", help="fit a model to data that is larger than the budget")
    fit.add_argument("--size", type=_size, default="2GiB", help="of the data (default: %(default)s)")
    fit.add_argument(
        "--budget", type=_size, default="256MiB", help="the memory budget (default: %(default)s)"
    )
    fit.add_argument("--steps", type=int, default=30, help="of the optimiser (default: %(default)s)")
    fit.set_defaults(run=lambda options: demo.run(options.size, options.budget, options.steps))
    return parser


def _info(options: argparse.Namespace) -> None:
    opened = open_source(options.path)
    sources = {None: opened} if isinstance(opened, Source) else trees.flatten(opened)[0]
    arrays = [
        {"key": key, "shape": s.shape, "dtype": s.dtype.name, "chunks": s.layout.chunks, "bytes": s.nbytes}
        for key, s in sources.items()
    ]
    if options.json:
        print(json.dumps({"path": options.path, "arrays": arrays}, indent=2))
        return
    rows = [["key", "shape", "dtype", "chunks", "size"]]
    for key, s in sources.items():
        rows.append(
            [key or "-", str(s.shape), s.dtype.name, str(s.layout.chunks or "-"), format_bytes(s.nbytes)]
        )
    print(format_table(rows))


def _convert(options: argparse.Namespace) -> None:
    tree, dtype = files.open(options.source, options.key), options.dtype
    if isinstance(tree, dict) and len(tree) == 1 and options.destination.lower().endswith(".npy"):
        (tree,) = tree.values()
    budget = options.budget
    if dtype is not None:
        with jax.enable_x64(True):
            for name, array in trees.flatten(tree)[0].items():
                if jit(_is_spoiled, budget=budget, static_argnums=1)(array, dtype):
                    raise StorageError(
                        f"{name} in {options.source} holds values that {dtype} cannot. Choose a wider dtype."
                    )
    file = {"chunks": options.chunks, "overwrite": options.overwrite}
    if files.holds_labels(options.destination) and (groups := _labelled(options)):
        from outsize.labelled import saving

        with settings.using(dataclasses.replace(settings.current(), chosen_budget=budget)):
            return saving.save(options.destination, groups, **file)
    convert = (lambda x: x) if dtype is None else (lambda x: _cast(x, dtype))
    files.write(options.destination, tree, convert, CallOptions.within(budget), **file)


def _labelled(options: argparse.Namespace) -> Any:
    """Return the source as xarray's datasets, if it names its axes and xarray can carry the names over."""
    if is_remote(options.destination) or not names_dimensions(options.source):
        return None
    if not importlib.util.find_spec("xarray"):
        warnings.warn(
            "Names and units are left out. To keep them, run: pip install outsize[xarray]", stacklevel=1
        )
        return None
    from outsize.labelled import saving

    return saving.opened(options.source, options.key, options.dtype)


def _cast(x: Any, dtype: np.dtype) -> Any:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def _is_spoiled(x: Any, dtype: np.dtype) -> Any:
    """Whether a cast would do more than round a float."""
    cast = _cast(x, dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        drops_part = x.imag != 0 if x.dtype.kind == "c" and dtype.kind != "c" else False
        return jnp.any(
            (jnp.isfinite(x) & ~jnp.isfinite(cast)) | (jnp.isnan(x) != jnp.isnan(cast)) | drops_part
        )
    is_changed = (cast.astype(x.dtype) != x) | ((cast < 0) != (x.real < 0))
    if jnp.issubdtype(x.dtype, jnp.inexact) and jnp.issubdtype(dtype, jnp.integer):
        # One past the largest integer is clipped to it, and rounds back to itself.
        is_changed |= x.real.astype(np.float64) >= float(jnp.iinfo(dtype).max + 1)
    return jnp.any(is_changed)


def _show_warning(message: Warning | str, *place: Any, **others: Any) -> None:
    print(f"outsize: warning: {' '.join(str(message).split())}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options.run(options)
        sys.stdout.flush()
    except OutsizeError as error:
        message = " ".join(str(error).split()).replace("overwrite=True", "--overwrite")
        print(f"outsize: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
