"""What Wine 8 lacks and Windows has. None of this applies to Windows itself."""

import asyncio
import ctypes
import ctypes.util
import selectors
import sys

IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
# Without it safetensors and moto do not load, and any error inside TensorStore ends the process.
LACKS_RANDOM = IS_WINE and not ctypes.util.find_library("bcryptprimitives")


class _Polling(selectors.SelectSelector):
    def select(self, timeout=None):
        return super().select(0.05 if timeout is None else min(timeout, 0.05))


if IS_WINE:  # which now and then loses the byte that wakes an event loop, so that zarr-python hangs
    asyncio.new_event_loop = lambda: asyncio.SelectorEventLoop(_Polling())
