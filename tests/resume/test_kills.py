"""Real processes, and real SIGKILLs between any two changes to the disk."""

import multiprocessing
import os
import signal

import jax
import numpy as np
import pytest

import outsize as oz
from tests.resume import victim
from tests.resume.programs import assert_close, bits, data

# Forks of a process that has imported JAX but not started it are safe, and quick.
processes = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
processes.set_forkserver_preload(["outsize"])
KILLED = -signal.SIGKILL if os.name == "posix" else signal.SIGTERM  # the exit code that psutil gives


@pytest.fixture
def is_killed(x, tmp_path):
    """Gives the run one more life, and checks what that leaves."""
    folder = tmp_path / "run"
    folder.mkdir()
    (tmp_path / "reference").mkdir()
    expected = victim.run(tmp_path / "reference")
    assert_close(expected, jax.jit(victim.program)(data()))

    def give_life(patience, marker=None):
        process = processes.Process(target=victim.live, args=(folder, patience, marker))
        process.start()
        process.join()
        assert process.exitcode in (0, KILLED)
        for name, whole in zip(["sums.npy", "twice.safetensors"], expected):
            if (folder / name).exists() or not process.exitcode:
                assert bits(oz.open(folder / name)) == bits(whole)
        if not process.exitcode:
            assert bits(list(np.load(tmp_path / "results.npz").values())) == bits(expected)
            assert os.listdir(folder / "state") == []
            assert sorted(os.listdir(folder)) == ["scratch", "state", "sums.npy", "twice.safetensors"]
        return process.exitcode != 0

    return give_life


@pytest.mark.slow
def test_lives_too_short_for_the_run_finish_it_together(is_killed, tmp_path):
    lives = 0
    while not (tmp_path / "run" / "sums.npy").exists():
        assert is_killed(80 + lives) or lives > 5
        lives += 1
        assert lives < 60
    assert lives > 5


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["sums.npy", "twice.safetensors"])
def test_a_kill_after_an_output_is_published(marker, is_killed):
    assert is_killed(1, marker)
    assert not is_killed(-1)
