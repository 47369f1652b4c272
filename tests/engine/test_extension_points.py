"""Rewrites, external operations and kernels can be added from outside, and the log explains each choice."""

import logging
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.core import ShapedArray

import outsize as oz
from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.ir.graph import Replacement, Value
from outsize.rewrites.registry import REWRITES, Declined, rewrite
from outsize.runtime.kernels.base import KERNEL_BUILDERS, Kernel, KernelSet, kernel_builder
from outsize.storage.blocks import read_block
from tests.engine.helpers import check, normal, on_disk

X, BUDGET = normal(5000, 40), "128KiB"


@pytest.fixture(autouse=True)
def registries(caplog):
    rewrites, builders = {name: list(each) for name, each in REWRITES.items()}, list(KERNEL_BUILDERS)
    with caplog.at_level(logging.DEBUG, "outsize"):
        yield
    REWRITES.clear()
    REWRITES.update(rewrites)
    KERNEL_BUILDERS[:] = builders


def computed(plan):
    return {node.name for step in plan.steps for node in step.computed}


def test_a_users_rewrite_sees_a_node_that_a_rewrite_of_the_whole_graph_would_take():
    @rewrite("sort")
    def unsorted(node, context):
        return Replacement(lambda x: x, saving=1)

    x = np.arange(100_000, 0, -1, dtype=np.float32)
    np.testing.assert_array_equal(oz.jit(jnp.sort, budget="256KiB")(oz.DiskArray.from_numpy(x)), x)


def test_rewrites_span_nodes_and_compete_on_what_they_save(caplog):
    def replacing(node, function, saving):
        square = node.inputs[0].node
        return Replacement(function, square.inputs, saving) if square and square.name == "square" else None

    @rewrite("sqrt")
    def modest(node, context):
        return replacing(node, lambda x: jnp.maximum(x, -x), 1)

    @rewrite("sqrt")
    def best(node, context):
        return replacing(node, jnp.abs, 2)

    @rewrite("sqrt")
    def unwilling(node, context):
        return Declined("it is not in the mood")

    assert computed(check(lambda x: jnp.sqrt(jnp.square(x)).sum(0), X, budget=BUDGET)) == {
        "abs",
        "reduce_sum",
    }
    for words in ("best taken", "modest refused", "best saves at least as much", "not in the mood"):
        assert words in caplog.text


def test_a_rewrite_that_costs_time_is_not_taken(caplog):
    rewrite("sin")(lambda node, context: Replacement(lambda x: jnp.cos(x - np.pi / 2), saving=-1))
    assert "cos" not in computed(check(lambda x: jnp.sin(x), X, budget=BUDGET))
    assert "1 s longer" in caplog.text


def test_a_rewrite_that_changes_a_type_is_an_error():
    rewrite("sin")(lambda node, context: lambda x: x[1:])
    with pytest.raises(oz.OutsizeError, match="must keep the shape and dtype"):
        oz.jit(lambda x: jnp.sin(x), budget=BUDGET)(on_disk(X))


@dataclass(frozen=True)
class Flip(ExternalOp):
    """Reverses the rows, by way of a temporary array."""

    name = "flip_for_a_test"
    height: int

    def result_types(self, x):
        return [ShapedArray(x.shape, x.dtype)]

    def cost(self, operands, results, memory):
        return Traffic([operands[0].nbytes], operands[0].nbytes, operands[0].nbytes)

    def stages(self, operands, results, memory):
        between, tasks = Value(results[0].shape, results[0].dtype), results[0].shape[0] // self.height
        return [Stage(self.move, tasks, operands, [between]), Stage(self.turn, tasks, [between], results)]

    def block(self, task, source):
        return read_block(source, (task * self.height, 0), (self.height, source.shape[1]))

    def move(self, task, sources, sinks):
        sinks[0].write((sources[0].shape[0] - (task + 1) * self.height, 0), self.block(task, sources[0]))

    def turn(self, task, sources, sinks):
        sinks[0].write((task * self.height, 0), self.block(task, sources[0])[::-1])


def test_an_external_operation_is_planned_and_run():
    rewrite("rev")(lambda node, context: Flip(height=100))
    f = oz.jit(lambda x: jnp.flip(x + 1, 0) * 2, budget=BUDGET)
    measured = f.profile(on_disk(X))
    np.testing.assert_array_equal(measured.result, (X[::-1] + 1) * 2)
    assert "flip for a test" in repr(measured.plan)
    assert measured.bytes_written == measured.plan.bytes_written == 4 * X.nbytes


def test_a_pass_can_call_numpy(compilations):
    class Negation(Kernel, KernelSet):
        def __getitem__(self, sizes):
            return self

        def __call__(self, positions, carries, tile):
            return [-np.asarray(tile)], [], []

    @kernel_builder
    def negation(step):
        return Negation() if {node.name for node in step.computed} <= {"neg", "result"} else None

    x = on_disk(X)
    compilations.clear()
    np.testing.assert_array_equal(oz.jit(lambda x: -x, budget=BUDGET)(x), -X)
    assert not compilations


def test_the_log_says_why_a_fusion_was_taken_or_refused(caplog):
    x = jax.ShapeDtypeStruct((10**8, 100), "float32")
    oz.jit(lambda x: (x - x.mean(0)) / x.std(0), budget="1GiB").explain(x)
    fusions = [message for message in caplog.messages if message.startswith("fusion")]
    assert any("deviations" in line and "taken: it shares the loops" in line for line in fusions)
    assert any("result" in line and "refused: " in line for line in fusions)
    assert "rewrite variance taken" in caplog.text
