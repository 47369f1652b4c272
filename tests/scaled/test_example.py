"""The FP8 transformer of the examples."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.scaled.support import ON_CPU, operand_dtypes

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_transformer.py"))


@pytest.mark.slow
def test_every_matmul_is_fp8_and_training_follows_float32():
    params, windows = EXAMPLE["initial_params"](np.random.default_rng(0)), np.zeros((32, 33), np.int32)
    dots = operand_dtypes("dot_general", EXAMPLE["in_fp8"](jax.grad), params, windows)
    assert len(dots) == 21 and (not ON_CPU or all("float8" in dtype.name for pair in dots for dtype in pair))
    curves, finals = EXAMPLE["compare"](12)
    assert finals["float32"] < 0.7 * curves["float32"][0]
    assert finals["FP8"] == pytest.approx(finals["float32"], rel=0.02)
