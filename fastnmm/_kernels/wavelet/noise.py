"""Measuring noise: the power of small cells of a tile, in a separable orthonormal basis."""

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel
from fastnmm._kernels.simd.operations import load, load_some, maximum, minimum, splat, store, store_some

LANES = 16  # cells that are transformed side by side


@helper
def _transform_axis(source: Array, basis: Array, length: int, stride: int, target: Array) -> None:
    """Multiply every line of the cells along one axis by the basis."""
    for block in range(0, source.size, length * stride):
        for line in range(block, block + stride, LANES):
            for k in range(length):
                coefficient = splat(0.0, LANES)
                for t in range(np.uint64(length)):
                    coefficient = (
                        coefficient + load(source, line + np.int64(t) * stride, LANES) * basis[np.uint64(k), t]
                    )
                store(target, line + k * stride, coefficient)


@kernel
def cell_powers(
    values: Array, starts: Array, offsets: Array, shape: Array, bases: Array, groups: Array, out: Array, at: int
) -> None:
    """Summarise the cells of each row of flat `values`, in out[row, figure, at:]. `out` must start as zeros.

    A cell's samples lie at its start plus `offsets`. The square of each coefficient is added to the figure that
    `groups` names. The last three figures are the cell's mean, its least value and its greatest.
    """
    cells = np.empty(offsets.size * LANES)
    spare = np.empty(offsets.size * LANES)
    _, figures, width = out.shape
    for row in range(len(values)):
        for first in range(0, starts.size, LANES):
            count = min(LANES, starts.size - first)
            for lane in range(LANES):
                start = starts[first + min(lane, count - 1)]
                for i in range(np.uint64(offsets.size)):
                    cells[i * np.uint64(LANES) + np.uint64(lane)] = values[
                        np.uint64(row), np.uint64(start + offsets[i])
                    ]

            # The first sample is taken from all, so that a large offset costs no digits and a constant gives zeros.
            origin = load(cells, 0, LANES)
            least = greatest = origin
            total = splat(0.0, LANES)
            for i in range(0, cells.size, LANES):
                sample = load(cells, i, LANES)
                least = minimum(least, sample)
                greatest = maximum(greatest, sample)
                total = total + (sample - origin)
                store(cells, i, sample - origin)

            stride = cells.size
            for axis in range(3):
                stride //= shape[axis]
                if shape[axis] > 1:
                    _transform_axis(cells, bases[axis], shape[axis], stride, spare)
                    cells, spare = spare, cells

            corner = row * figures * width + at + first
            for i in range(offsets.size):
                coefficient = load(cells, i * LANES, LANES)
                place = corner + groups[i] * width
                store_some(out, place, load_some(out, place, LANES, count) + coefficient * coefficient, count)
            store_some(out, corner + (figures - 3) * width, origin + total * (1 / offsets.size), count)
            store_some(out, corner + (figures - 2) * width, least, count)
            store_some(out, corner + (figures - 1) * width, greatest, count)
