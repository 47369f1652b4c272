"""Local files: noticing that one has changed, and turning the system's errors into ours."""

import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from outsize import meter
from outsize.errors import StorageError, format_bytes
from outsize.system.files import CLOCK_TICK, WRITE_ADVICE, allocate, open_descriptor, read_at, write_at

PathLike = str | os.PathLike[str]
Stamp = tuple[int, int, int]

PARTIAL = ".outsize-partial-"  # how the name starts of a folder that holds an unfinished output

_COARSE_TICK = 2.0  # of FAT; HFS+ and Lustre keep whole seconds


def resolve(path: PathLike) -> Path:
    """The path in a form that outlasts a change of directory."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def final_name(path: object) -> str:
    """The name that the user gave to an output, from that of its draft."""
    return re.sub(re.escape(PARTIAL) + r"[0-9a-f-]+[/\\]", "", str(path))


def is_stray(name: str) -> bool:
    """Return True for what a file manager leaves in the folders that it shows."""
    return name in (".DS_Store", "Thumbs.db", "desktop.ini") or name.startswith("._")


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def changed(name: object, how: str = "changed") -> StorageError:
    return StorageError(f"{name} was {how} after it was opened. Open it again once nothing is writing to it.")


def let_clock_tick(modified: float) -> None:
    """Wait until a further write would get a later time than ``modified``, and so be noticed."""
    age, tick = time.time() - modified, CLOCK_TICK
    if modified % 1 == 0:
        tick += _COARSE_TICK if modified % _COARSE_TICK == 0 else 1
    if 0 <= age < tick:
        time.sleep(tick - age)


@dataclass(frozen=True)
class File:
    """A file that is opened for each access, so that it holds no descriptor and can be pickled."""

    path: Path
    size: int
    stamp: Stamp | None = None  # None for one of our own that is still being written

    @classmethod
    def snapshot(cls, path: Path) -> "File":
        """The file as it is now: any later change is an error."""
        with reading(path):
            status = path.stat()
        let_clock_tick(status.st_mtime)
        return cls(path, status.st_size, stamp(status))

    @classmethod
    def create(cls, path: Path, header: bytes, size: int) -> "File":
        with writing(path, size):
            stream = open(path, "xb")  # noqa: SIM115  Windows removes it only once it is closed.
            try:
                with stream:
                    allocate(stream.fileno(), size)
                    stream.write(header)
            except BaseException:
                path.unlink()
                raise
        return cls(path, size)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor to read from. A change before or during its use is an error."""
        try:
            descriptor = open_descriptor(self.path)
            try:
                yield descriptor
                self._compare(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except EOFError:
            raise changed(self.path, "truncated") from None
        except StorageError:
            self.check()  # a change is the likelier cause of a bad value
            raise
        except OSError as error:
            self.check()
            raise _unreadable(self.path, error) from error

    def read(self, offset: int, length: int) -> bytes:
        """Up to ``length`` bytes, fewer at the end of the file."""
        data = bytearray(max(0, min(length, self.size - offset)))
        with self.opened() as descriptor:
            read_into(descriptor, memoryview(data), offset)
        return bytes(data)

    def check(self) -> None:
        with reading(self.path):
            try:
                self._compare(self.path.stat())
            except FileNotFoundError:
                raise changed(self.path, "deleted") from None

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            raise changed(self.path, "truncated")
        if self.stamp not in (None, stamp(status)):
            raise changed(self.path)


def read_into(descriptor: int, memory: memoryview, offset: int) -> None:
    meter.count(bytes_read=len(memory))
    while memory:
        count = read_at(descriptor, memory[: 2**30], offset)  # macOS refuses 2 GiB at once
        if count == 0:
            raise EOFError
        memory, offset = memory[count:], offset + count


def write_from(descriptor: int, memory: memoryview, offset: int) -> None:
    meter.count(bytes_written=len(memory))
    while memory:
        count = write_at(descriptor, memory[: 2**30], offset)
        memory, offset = memory[count:], offset + count


def _unreadable(path: Path, error: OSError) -> StorageError:
    return StorageError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from error


@contextlib.contextmanager
def writing(path: Path, needed: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise no_space(path, needed, error.strerror) from error
        raise StorageError(
            f"Cannot write {final_name(path)}: {error.strerror or error}. {WRITE_ADVICE}."
        ) from error


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def free_space(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def no_space(path: Path, needed: int, cause: str | None = "Not enough space") -> StorageError:
    return StorageError(
        f"{cause} for {final_name(path)}: {format_bytes(needed)} needed, "
        f"{format_bytes(free_space(path))} free. Free some space or choose a place on another disk."
    )


def require_space(path: Path, needed: int) -> None:
    if needed > free_space(path):
        raise no_space(path, needed)
