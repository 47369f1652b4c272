"""Files that act when a process reads them."""

import os
import signal
import time
from pathlib import Path

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import Source, open_source


class Watched(Source):
    """Logs who reads which row, and then does ``action(self, row)``."""

    def __init__(self, path, action=None):
        self.source, self.log, self.action = open_source(path), str(path.with_suffix(".log")), action
        self.shape, self.dtype, self.layout = self.source.shape, self.source.dtype, self.source.layout
        self.name = self.source.name
        Path(self.log).write_text("")

    @property
    def array(self):
        return oz.DiskArray(self)

    def reads(self):
        return [tuple(map(int, line.split())) for line in Path(self.log).read_text().splitlines()]

    def readers(self):
        return {process for process, _ in self.reads()}

    def read(self, start, out):
        with open(self.log, "a") as log:
            log.write(f"{os.getpid()} {start[0]}\n")
        if self.action:
            self.action(self, start[0])
        self.source.read(start, out)

    def check(self):
        self.source.check()

    def identity(self):
        return self.source.identity()


def _is_first_late_read(source, row):
    try:
        return row > 0.6 * source.shape[0] and not os.mkdir(source.log + ".done")
    except FileExistsError:
        return False


def die_once(source, row):
    if _is_first_late_read(source, row):
        os.kill(os.getpid(), signal.SIGKILL)


def fail_late(source, row):
    if row > 0.6 * source.shape[0]:
        raise StorageError("The disk failed.")


def dawdle(source, row):
    time.sleep(0.05)


def press_ctrl_c(client_process, source, row):
    if len(source.reads()) > 6 and _is_first_late_read(source, source.shape[0]):
        os.kill(client_process, signal.SIGINT)
    dawdle(source, row)
