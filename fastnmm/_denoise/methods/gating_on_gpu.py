"""Running the gates of the undecimated wavelet transform on a GPU: one kernel for each step of the recipe."""

import math

import numpy as np

from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.transforms.placement import Placement, place
from fastnmm._denoise.transforms.recipes import Recipe
from fastnmm._engine import gpu
from fastnmm._engine.tiles import Box, box_corner, box_shape
from fastnmm._kernels.cpu.wavelet import steps
from fastnmm._kernels.cuda import runtime, wavelet
from fastnmm._types import Array, Floats

LARGEST_WORKSPACE = 1 << 27  # bytes, unless one row needs more


def removed(
    recipe: Recipe,
    values: Array,
    core: Box,
    scale: Floats,
    local_variance: Array | None,
    band_variance: Floats,
    mixes: Floats,
) -> Array:
    """Return what mixes[row, band] remove from the core of some rows, which is taken as one tile."""
    placement = place(recipe, box_shape(core), values.dtype, in_place=False)
    out: Array = gpu.cupy().empty((len(values), *box_shape(core)), values.dtype)
    count = max(LARGEST_WORKSPACE // (placement.room * values.itemsize), 1)
    for start in range(0, len(values), count):
        some = slice(start, start + count)
        local = None if local_variance is None else local_variance[some].astype(values.dtype, copy=False)
        out[some] = _run(placement, values[some], core, scale[some], local, band_variance[some], mixes[some])
    return out


def _shared_offsets(core: Array) -> Array:
    """Return for each row an offset that a lattice of its samples shares, as `steps.shared_offset` does."""
    lattice = core[(slice(None), *(slice(None, None, 1 + length // steps.PROBES) for length in core.shape[1:]))]
    return np.maximum(lattice.min(SPACE), 0) + np.minimum(lattice.max(SPACE), 0)  # type: ignore[no-any-return]


def _run(
    placement: Placement,
    values: Array,
    core: Box,
    scale: Floats,
    local: Array | None,
    band_variance: Floats,
    mixes: Floats,
) -> Array:
    program = placement.program
    rows = len(values)
    room = gpu.cupy().empty((rows, placement.room), values.dtype)
    # These go to every kernel, so they are made ready once.
    work, offsets, weights, variances, mixes = runtime.argument(
        (room, program.offsets, program.weights, band_variance, mixes)
    )
    strides = program.plane, program.line
    first = tuple(start - lead for start, lead in zip(box_corner(core), program.lead, strict=True))
    per_scale = np.divide(1, scale, out=np.zeros(rows), where=scale > 0)

    for entry in program.steps.tolist():
        own = dict(zip(steps.STEP.names or (), entry, strict=True))
        span = (own["planes"] - 1) * program.plane + (own["lines"] - 1) * program.line + own["length"]
        step = wavelet.Launch(own["target"], span, own["first_tap"], own["taps"])
        kind = own["kind"]
        if kind == steps.READ_SAMPLES:
            centres = _shared_offsets(values[(slice(None), *core)])
            runtime.launch(wavelet.read, rows * span, work, step, values, first, *strides, centres, per_scale)
        elif kind == steps.READ_VARIANCE and local is not None:
            zeros = np.zeros(rows, values.dtype)
            runtime.launch(wavelet.read, rows * span, work, step, local, first, *strides, zeros, np.ones(rows))
        elif kind == steps.FILTER or (kind == steps.FILTER_VARIANCE and local is not None):
            runtime.launch(wavelet.add_taps, rows * span, work, step, offsets, weights)
        elif kind == steps.SQUARES:
            runtime.launch(wavelet.add_squares, rows * span, work, step, offsets)
        elif kind == steps.GATE:
            of_gate = own["band"], own["neighbours"], -1 if local is None else own["variance"]
            runtime.launch(wavelet.gate, rows * span, work, step, offsets, *of_gate, variances, mixes)

    slot = room[:, program.result :][:, : math.prod(placement.slot_shape)].reshape(rows, *placement.slot_shape)
    result = slot[(slice(None), *map(slice, program.tile))]
    return result * gpu.beside(result, scale.astype(values.dtype).reshape(-1, 1, 1, 1))  # type: ignore[no-any-return]
