import pytest

import outsize as oz
from tests.disk.support import BUDGET


@pytest.fixture
def scratch(tmp_path):
    """The mode is on, and the value lists the files in scratch space."""
    folder = tmp_path / "scratch"
    with oz.memory_budget(BUDGET, scratch_dir=folder, allow_tmpfs=True):
        yield lambda: sorted(path for path in folder.rglob("*") if path.suffix in (".npy", ".bin"))


@pytest.fixture
def plans(monkeypatch):
    """The plans that have run."""
    from outsize.runtime.executor import Executor

    seen, run = [], Executor.__call__

    def recorded(self, *args, **kwargs):
        seen.append(self.plan)
        return run(self, *args, **kwargs)

    monkeypatch.setattr(Executor, "__call__", recorded)
    return seen
