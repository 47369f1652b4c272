"""Low precision: arrays held as narrow data times a scale, and the rewrite that computes with them."""

# Importing a module of rules registers them.
from outsize.scaled import contractions, control, exact, movement  # noqa: F401
from outsize.scaled.array import ScaledArray
from outsize.scaled.casts import cast_backward, cast_forward
from outsize.scaled.extension import register_scaled_op
from outsize.scaled.manual import as_unscaled, data_and_scale, debug_callback, rescale
from outsize.scaled.rounding import as_scaled
from outsize.scaled.transform import autoscale

__all__ = [
    "ScaledArray",
    "as_scaled",
    "as_unscaled",
    "autoscale",
    "cast_backward",
    "cast_forward",
    "data_and_scale",
    "debug_callback",
    "register_scaled_op",
    "rescale",
]
