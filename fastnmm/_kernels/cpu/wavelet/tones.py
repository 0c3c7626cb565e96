"""The sums that fit the gates of local cosines. `formulas/frames.py` says what the frames are."""

from typing import Any

from fastnmm._kernels.compiler import kernel, leaf
from fastnmm._kernels.cpu.simd.operations import evens, lanes_in, load_some, odds, store_some
from fastnmm._kernels.cpu.wavelet.filters import LINE, STRIP
from fastnmm._kernels.formulas.frames import NEIGHBOURS
from fastnmm._kernels.formulas.gates import GATES, TINY, each_gate, gate_divergence
from fastnmm._kernels.formulas.primitives import maximum
from fastnmm._types import Array


@leaf
def _real_and_imaginary(parts: Array, k: int) -> tuple[Any, Any]:
    both = load_some(parts, 2 * k, lanes_in(parts, STRIP), len(parts) - 2 * k)
    return evens(both), odds(both)


@leaf
def _add(sums: Array, k: int, terms: Any) -> None:
    store_some(sums, k, load_some(sums, k, lanes_in(sums, LINE), len(sums) - k) + terms, len(sums) - k)


@kernel
def add_moments(parts: Array, variance: Array, correlation: Array, local: Array, weights: Array, sums: Array) -> None:
    """Add the products of the gates' terms to sums[row, :GATES, :, frequency], and their divergences after those.

    `parts` has the real and the imaginary part of each coefficient in turn. So has `correlation`, which is that of a
    coefficient's noise with the next frame's. `variance` is V, and `local` is each frame's g.
    """
    lanes = lanes_in(parts, LINE)
    rows, count = variance.shape
    for row in range(rows):
        for frame in range(weights.shape[1]):
            weight, g = weights[row, frame], local[row, frame + 1]
            for k in range(0, count, lanes):
                x0, y0 = _real_and_imaginary(parts[row, frame], k)
                x, y = _real_and_imaginary(parts[row, frame + 1], k)
                x2, y2 = _real_and_imaginary(parts[row, frame + 2], k)
                cosine, sine = _real_and_imaginary(correlation[row], k)
                own = load_some(variance[row], k, lanes, count - k)

                square = x * x + y * y
                squares = x0 * x0 + y0 * y0 + square + x2 * x2 + y2 * y2
                along_noise = square + (x * (x0 + x2) + y * (y0 + y2)) * cosine + (x * (y2 - y0) - y * (x2 - x0)) * sine
                response = along_noise / maximum(squares, TINY) * own
                shares = each_gate(squares, 1 / (own * (NEIGHBOURS * max(g, TINY))))
                for i in range(GATES):
                    for j in range(GATES):
                        _add(sums[row, i, j], k, square * weight * shares[i] * shares[j])
                    _add(sums[row, GATES, i], k, gate_divergence(shares[i], own, response) * (weight * g))
