"""What Wine 8 lacks and Windows has. None of this applies to Windows itself."""

import asyncio
import ctypes
import ctypes.util
import os
import selectors
import struct
import sys
import tempfile
from pathlib import Path


class _Polling(selectors.SelectSelector):
    def select(self, timeout=None):
        return super().select(0.05 if timeout is None else min(timeout, 0.05))


def _forwarding_dll(name, target):
    """A library with no code, whose one function stands for another library's."""
    base, size = 0x1000, 0x200  # of its one section
    tables, text = base + 40, base + 52
    exports = struct.pack("<12x7I", text, 1, 1, 1, tables, tables + 4, tables + 8)
    exports += struct.pack("<3I", text + len(name) + 1, text, 0) + f"{name}\0{target}\0".encode()
    header = b"".join([
        struct.pack("<2s58xI4s", b"MZ", 64, b"PE"),
        struct.pack("<2H12x2H", 0x8664, 1, 240, 0x2022),  # x86-64, and a DLL
        struct.pack("<H22xQ2IH6xH6x2I4xH38x", 0x20B, 2**33, base, size, 6, 6, 2 * base, size, 3),
        struct.pack("<3I120x", 16, base, size),  # the first of 16 directories is that of exports
        struct.pack("<8s4I12xI", b".edata", size, base, size, size, 0x40000040),
    ])  # fmt: skip
    return header.ljust(size, b"\0") + exports.ljust(size, b"\0")


def complete():
    if sys.platform != "win32" or not hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
        return
    # Wine now and then loses the byte that wakes an event loop, and zarr-python hangs.
    asyncio.new_event_loop = lambda: asyncio.SelectorEventLoop(_Polling())
    # Without this library safetensors and moto do not load, and an error inside TensorStore ends the process.
    if not ctypes.util.find_library("bcryptprimitives"):
        path = Path(tempfile.mkdtemp()) / "bcryptprimitives.dll"
        path.write_bytes(_forwarding_dll("ProcessPrng", "advapi32.SystemFunction036"))
        os.environ["PATH"] += f";{path.parent}"  # for the processes that tests start
    ctypes.WinDLL(ctypes.util.find_library("bcryptprimitives"))
