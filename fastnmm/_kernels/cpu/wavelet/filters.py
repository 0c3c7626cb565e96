"""Loops over a whole tile that come before and after a transform, and what the transforms' kernels share."""

from fastnmm._kernels.compiler import kernel
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load_some, store_some, total
from fastnmm._kernels.formulas.gates import broken_line
from fastnmm._kernels.formulas.primitives import magnitude, minimum, muladd
from fastnmm._kernels.formulas.programs import Corner as Corner
from fastnmm._types import Array

ROUGHEST = 30.0**2
LINE = 64  # bytes in a cache line, and in the vectors of most steps
STRIP = 128  # bytes at a time: enough independent sums to keep the multipliers busy


@kernel
def screen(stack: Array, unit: Array, patch: Array, largest: float, jump: float, out: Array) -> tuple[bool, bool, bool]:
    """Do what the package's function of this name says, for a contiguous stack. It may be `out` itself."""
    lanes = lanes_in(stack, STRIP)
    everything = (1 << lanes) - 1
    size = stack[0].size
    patch_length = patch[-1] if patch.size else size
    tame = everything
    jumps = constant = 0
    for row in range(len(stack)):
        values, factor = stack[row], 1 / unit[row]
        for i in range(0, size, lanes):
            rest = size - i
            x = load_some(values, i, lanes, rest) * factor
            tame &= bits(magnitude(x) <= largest)
            step = load_some(values, i + 1, lanes, rest - 1) * factor - x
            jumps |= bits(magnitude(step) > jump) & (everything if rest > lanes else (1 << rest - 1) - 1)

            starts = rest - patch_length
            if starts > 0 and not constant:
                constant = everything if starts >= lanes else (1 << starts) - 1
                for number in range(patch.size):
                    constant &= bits(x == load_some(values, i + patch[number], lanes, starts) * factor)
                    if not constant:
                        break
            store_some(out, row * size + i, x, rest)
    return tame != everything, jumps != 0, constant != 0


@kernel
def mix_channels(matrices: Array, channels: Array, out: Array) -> None:
    """Write matrices @ channels, with rounding that does not depend on where a sample lies.

    Three rows are made at once, which share their loads. The last row stands in for any beyond it.
    """
    lanes = lanes_in(out, STRIP)
    signals, count, length = out.shape
    for signal in range(signals):
        matrix = matrices[signal]
        for i in range(0, length, lanes):
            start = signal * count * length + i
            for row0 in range(0, count, 3):
                row1, row2 = min(row0 + 1, count - 1), min(row0 + 2, count - 1)
                sum0 = sum1 = sum2 = load_some(out, 0, lanes, 0)
                for column in range(count):
                    x = load_some(channels, start + column * length, lanes, length - i)
                    sum0 = muladd(x, matrix[row0, column], sum0)
                    sum1 = muladd(x, matrix[row1, column], sum1)
                    sum2 = muladd(x, matrix[row2, column], sum2)
                store_some(out, start + row0 * length, sum0, length - i)
                store_some(out, start + row1 * length, sum1, length - i)
                store_some(out, start + row2 * length, sum2, length - i)


@kernel
def broken_lines(values: Array, lines: Array, knots: Array, bends: Array, out: Array) -> None:
    """Map each row through its own `broken_line`."""
    lanes = lanes_in(values, STRIP)
    rows, length = values.shape
    for row in range(rows):
        for i in range(0, length, lanes):
            x = load_some(values, row * length + i, lanes, length - i)
            store_some(out, row * length + i, broken_line(x, row, lines, knots, bends), length - i)


@kernel
def flag_other_than_one(values: Array, flags: Array) -> None:
    """Flag each row that has any value but 1, which is nearly always its first."""
    for row in range(len(values)):
        for value in values[row]:
            if value != 1:
                flags[row] = True
                break


@kernel
def add_roughness(values: Array, corner: Corner, size: Corner, scale: Array, out: Array) -> None:
    """Add the squared Laplacians in each line of a box to out[row, 0, line % phases], and their count to out[row, 1].

    They are in units of each row's `scale`. Beyond ROUGHEST no gate removes anything, so it is their limit.
    """
    lanes = lanes_in(values, STRIP)
    rows, depth, height, width = values.shape
    first = corner[2] + 1
    length = size[2] - 2
    for row in range(rows):
        per_scale = 1 / scale[row] if scale[row] else 0.0
        for i in range(size[0]):
            for j in range(1, size[1] - 1):
                start = ((row * depth + corner[0] + i) * height + corner[1] + j) * width + first
                squares = load_some(values, 0, lanes, 0)
                for k in range(0, length, lanes):
                    at = start + k
                    rest = length - k
                    along = load_some(values, at - 1, lanes, rest) + load_some(values, at + 1, lanes, rest)
                    across = load_some(values, at - width, lanes, rest) + load_some(values, at + width, lanes, rest)
                    laplacian = (load_some(values, at, lanes, rest) - (along + across) * 0.25) * per_scale
                    squares = squares + minimum(laplacian * laplacian, ROUGHEST)
                out[row, 0, j % out.shape[2]] += total(squares)
                out[row, 1, j % out.shape[2]] += length
