"""A saved state is continued only by its own call, and a refusal loses nothing."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.runtime.checkpoint.directory import CheckpointDirectory
from tests.resume.programs import BUDGET, assert_close, data

WEIGHTS = np.linspace(0, 1, 2000, dtype=np.float32)


def program(inner=0.5, table=WEIGHTS, activation=jnp.tanh):
    def f(x, w):
        smooth = jax.lax.scan(lambda c, row: (c * inner + row,) * 2, w, x)[1]
        return activation(smooth * jnp.sum(table))

    return f


@pytest.fixture
def state(x, tmp_path, interrupter):
    """The folder of an interrupted run, which the test must leave able to continue."""
    folder, w = tmp_path / "state", jnp.ones(8)
    assert interrupter.attempt(6, oz.jit(program(), budget=BUDGET, resume=folder), x, w) is None
    before = {path: path.read_bytes() for path in folder.iterdir()}
    yield folder
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert_close(oz.jit(program(), budget=BUDGET, resume=folder)(x, w), jax.jit(program())(data(), w))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "other",
    [
        program(activation=jnp.sin),
        program(inner=0.5000001),
        program(table=np.where(np.arange(2000) == 1000, 0, WEIGHTS)),
    ],
    ids=["operation", "literal in a loop", "one element of a constant"],
)
def test_another_program(other, x, state):
    with pytest.raises(oz.StorageError, match="different program"):
        oz.jit(other, budget=BUDGET, resume=state)(x, jnp.ones(8))


def test_other_arguments(x, state, tmp_path):
    resumable = oz.jit(program(), budget=BUDGET, resume=state)
    with pytest.raises(oz.StorageError, match=r"input 1 \(float32\[8\]\) has changed"):
        resumable(x, jnp.ones(8).at[3].set(2))
    np.save(tmp_path / "y.npy", data() + 1)
    with pytest.raises(oz.StorageError, match=r"input 0 \(.*y\.npy\) has changed, or is another"):
        resumable(oz.open(tmp_path / "y.npy"), jnp.ones(8))


def test_other_spaces_and_settings(x, state, tmp_path):
    with pytest.raises(oz.StorageError, match="out_spaces"):
        oz.jit(program(), budget=BUDGET, resume=state, out_spaces=tmp_path / "y.npy")(x, jnp.ones(8))
    with jax.threefry_partitionable(False), pytest.raises(oz.StorageError, match="partitionable=False"):
        oz.jit(program(), budget=BUDGET, resume=state)(x, jnp.ones(8))


def test_a_folder_that_is_in_use(x, state):
    with (
        pytest.raises(oz.StorageError, match="in use by a run that is still alive"),
        CheckpointDirectory(state),
    ):
        oz.jit(program(), budget=BUDGET, resume=state)(x, jnp.ones(8))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"step": ', '"step": 1'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 1}), "version 1"),
    ],
)
def test_a_record_that_cannot_be_trusted(damage, message, x, state):
    record = state / "outsize-resume.json"
    text = record.read_text()
    record.write_text(damage(text))
    with pytest.raises(oz.StorageError, match=message):
        oz.jit(program(), budget=BUDGET, resume=state)(x, jnp.ones(8))
    record.write_text(text)


def test_a_lost_array_is_not_taken_for_zeros(x, state, tmp_path):
    for path in list(state.glob("*.bin")):
        path.rename(tmp_path / "away")
        with pytest.raises(oz.StorageError, match=f"{path.name} is missing"):
            oz.jit(program(), budget=BUDGET, resume=state)(x, jnp.ones(8))
        (tmp_path / "away").rename(path)


def test_a_rewritten_file_and_the_way_to_start_again(x, tmp_path, interrupter):
    resumable = oz.jit(lambda x: x * 2, budget=BUDGET, resume=tmp_path / "state")
    assert interrupter.attempt(3, resumable, x) is None
    np.save(tmp_path / "x.npy", data() + 1)
    with pytest.raises(oz.StorageError, match=r"x\.npy\) has changed") as refusal:
        resumable(oz.open(tmp_path / "x.npy"))
    os.unlink(str(refusal.value).split("delete ")[-1].rstrip("."))
    assert_close(resumable(oz.open(tmp_path / "x.npy")), (data() + 1) * 2)
    assert os.listdir(tmp_path / "state") == []


def test_a_file_of_someone_else_is_not_taken_for_the_published_one(x, tmp_path, interrupter, monkeypatch):
    resumable = oz.jit(
        lambda x: x * 2, budget=BUDGET, out_spaces=tmp_path / "y.npy", resume=tmp_path / "state"
    )

    def interrupted(output):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("outsize.storage.Output._prepare", interrupted)
        assert interrupter.attempt(None, resumable, x) is None
    np.save(tmp_path / "y.npy", data())
    with pytest.raises(oz.StorageError, match="exists"):
        resumable(x)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), data())


@pytest.mark.parametrize("folder", [True, "", "s3://bucket/state", "x.npy"])
def test_what_is_not_a_folder(folder, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(oz.StorageError, match=r"not a local folder|Cannot write"):
        oz.jit(lambda x: x.sum(), budget=BUDGET, resume=folder)(x)
