"""Reading and writing boxes of an array in each format, scratch space, and atomic publishing."""

from outsize.storage.base import Layout, Loan, Sink, Source
from outsize.storage.boxes import aligned_empty, narrow
from outsize.storage.folders import write_atomically
from outsize.storage.foreign import is_reader
from outsize.storage.memory import MemorySink, MemorySource
from outsize.storage.opening import open_source, read_metadata
from outsize.storage.output import Output, publish_together
from outsize.storage.scratch import DurableArray, Scratch, ScratchArray

__all__ = [
    "DurableArray",
    "Layout",
    "Loan",
    "MemorySink",
    "MemorySource",
    "Output",
    "Scratch",
    "ScratchArray",
    "Sink",
    "Source",
    "aligned_empty",
    "is_reader",
    "narrow",
    "open_source",
    "publish_together",
    "read_metadata",
    "write_atomically",
]
