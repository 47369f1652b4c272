import numpy as np
import pytest

import outsize as oz
from outsize.runtime.checkpoint import checkpointer
from outsize.runtime.checkpoint.directory import CheckpointDirectory
from outsize.runtime.tile_loop import TileLoop
from tests.resume.programs import data


@pytest.fixture
def x(tmp_path):
    np.save(tmp_path / "x.npy", data())
    return oz.open(tmp_path / "x.npy")


class Interrupter:
    """Saves at every chance, and presses Ctrl-C just before the ``patience``-th save of each call."""

    def __init__(self, monkeypatch):
        self.patience, self.saves, self.tiles = None, 0, 0
        commit, tick = CheckpointDirectory.commit, TileLoop._absorb_tile

        def counted_commit(*arguments):
            self.saves += 1
            if self.saves == self.patience:
                raise KeyboardInterrupt
            commit(*arguments)

        def counted_tick(*arguments):
            self.tiles += 1
            tick(*arguments)

        monkeypatch.setattr(checkpointer, "SAVE_INTERVAL", 0)
        monkeypatch.setattr(checkpointer, "WORK_PER_SAVE", 0)
        monkeypatch.setattr(CheckpointDirectory, "commit", counted_commit)
        monkeypatch.setattr(TileLoop, "_absorb_tile", counted_tick)
        monkeypatch.setattr("os.fsync", lambda descriptor: None)  # only a power cut could tell

    def attempt(self, patience, f, *arguments):
        """The result, or None if the call was interrupted."""
        self.patience, self.saves = patience, 0
        try:
            return f(*arguments)
        except KeyboardInterrupt:
            return None
        finally:
            self.patience = None


@pytest.fixture
def interrupter(monkeypatch):
    return Interrupter(monkeypatch)
