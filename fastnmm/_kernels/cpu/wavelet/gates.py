"""Running the gates on tiles of the undecimated transform: to remove noise, and for the sums that fit their mixes."""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import kernel, leaf_helper
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load, load_some, store, store_some, total
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.cpu.wavelet.filters import LINE, STRIP
from fastnmm._kernels.cpu.wavelet.quadratic import add_gram
from fastnmm._kernels.cpu.wavelet.steps import add_squares, add_taps, read
from fastnmm._kernels.formulas import programs
from fastnmm._kernels.formulas.gates import GATES, TINY, each_gate, gate_divergence, removed_share
from fastnmm._kernels.formulas.primitives import maximum, muladd, where
from fastnmm._kernels.formulas.programs import Corner, Program
from fastnmm._types import Array


class Stack(NamedTuple):
    """Rows of samples, and their noise."""

    values: Array
    corner: Corner  # of the core
    scale: Array  # (rows,): nothing is removed from a row with 0
    offset: Array  # (rows,)
    varies: Array  # (rows,): whether g is needed
    local_variance: Array  # g, like the values; it is read only for the rows that vary
    band_variance: Array  # (rows, bands): V


@leaf_helper
def _gate(step: Array, program: Program, variance: float, varies: bool, mix: Array, work: Array) -> None:
    """Fill a box with what a mix of the gates removes from a band."""
    lanes = lanes_in(work, STRIP)
    left, middle, right = program.squares, program.squares + step["apart"], program.squares + 2 * step["apart"]
    per_square = 1 / (3 * step["column"] * variance)
    mix0, mix1, mix2 = mix[0], mix[1], mix[2]
    for i in range(step["planes"]):
        for top in range(0, step["lines"], program.few_lines):
            start, lines = i * program.plane + top * program.line, min(program.few_lines, step["lines"] - top)
            add_squares(step, program, start, lines, work)
            own = start + program.offsets[step["first_tap"]]
            target, local_variance = start + step["target"], start + step["variance"]
            for j in range(lines):
                at = j * program.line
                end = at + step["length"]
                while at < end:
                    squares = load(work, left + at, lanes) + load(work, middle + at, lanes)
                    squares = squares + load(work, right + at, lanes)
                    if varies:
                        squares = squares / maximum(load(work, local_variance + at, lanes), TINY)
                    share = removed_share(squares, per_square, mix0, mix1, mix2)
                    store(work, target + at, load(work, own + at, lanes) * share)
                    at += lanes


@leaf_helper
def _gate_terms(
    step: Array, program: Program, covariance: Array, varies: bool, live: Array, work: Array
) -> tuple[float, float, float]:
    """Fill three slots with what each gate removes from a band, and return the derivative of each along the noise.

    Its last taps are all the coefficient's neighbours, and opposite ones are equally far from their two ends. The
    derivatives are summed over the coefficients that are centred on live samples. `covariance` is that of a
    coefficient's noise at each lag.
    """
    lanes = lanes_in(work, LINE)
    centre = program.offsets[step["first_tap"]]
    others = program.offsets[step["first_tap"] + 1 + step["column"] : step["first_tap"] + step["taps"]]
    per_product = 6.0 * step["column"] / (1 + len(others))  # allowing for squares that are counted thrice
    target, local_variance, live_start = step["target"], step["variance"], step["live"]
    variance = covariance[0]
    per_square = 1 / (3 * step["column"] * variance)
    slope0 = slope1 = slope2 = load_some(work, 0, lanes, 0)
    for i in range(step["planes"]):
        for j in range(step["lines"]):
            start = i * program.plane + j * program.line
            if not j % program.few_lines:
                add_squares(step, program, start, min(program.few_lines, step["lines"] - j), work)
            left = program.squares + j % program.few_lines * program.line
            middle, right = left + step["apart"], left + 2 * step["apart"]
            for k in range(0, step["length"], lanes):
                at = start + k
                own = load(work, centre + at, lanes)
                squares = load(work, left + k, lanes) + load(work, middle + k, lanes) + load(work, right + k, lanes)
                weight = load(live, live_start + at, lanes)
                counts = weight > 0.0
                relative = squares = maximum(squares, TINY)  # past the line's end, it could be anything
                if varies:
                    local = maximum(load(work, local_variance + at, lanes), TINY)
                    relative = squares / local
                    weight = where(counts, local, 0.0)
                gate0, gate1, gate2 = each_gate(relative, per_square)
                store(work, target + at, own * gate0)
                store(work, target + program.slot + at, own * gate1)
                store(work, target + 2 * program.slot + at, own * gate2)

                if bits(counts):
                    along_noise = own * variance
                    for other in range(len(others) // 2):
                        opposite = others[np.uint64(len(others) - 1 - other)]
                        pair = load(work, at + others[other], lanes) + load(work, at + opposite, lanes)
                        along_noise = muladd(pair, covariance[1 + other], along_noise)
                    response = where(counts, own * per_product / squares * along_noise, 0.0)
                    slope0 = muladd(weight, gate_divergence(gate0, variance, response), slope0)
                    slope1 = muladd(weight, gate_divergence(gate1, variance, response), slope1)
                    slope2 = muladd(weight, gate_divergence(gate2, variance, response), slope2)
    return total(slope0), total(slope1), total(slope2)


@leaf_helper
def _plain_step(step: Array, stack: Stack, row: int, corner: Corner, program: Program, work: Array) -> None:
    """Run any step but a gate, for the tile at `corner`."""
    kind = step["kind"]
    if kind == programs.FILTER or (kind == programs.FILTER_VARIANCE and stack.varies[row]):
        add_taps(step, program.offsets, program.weights, program.plane, work)
    elif kind == programs.READ_SAMPLES or (kind == programs.READ_VARIANCE and stack.varies[row]):
        first = corner[0] - program.lead[0], corner[1] - program.lead[1], corner[2] - program.lead[2]
        values, offset, scale = stack.values[row], 0.0, 1.0
        if kind == programs.READ_SAMPLES:
            offset = stack.offset[row]
            scale = 1 / stack.scale[row]
        else:
            values = stack.local_variance[row]
        read(values, first, offset, scale, step, work)


@leaf_helper
def _remove_in_tiles(arguments: tuple[Stack, Program, Array, Array, Array, Array], thread: int) -> None:
    """Do one thread's share of the tiles, in its own row of the workspaces."""
    stack, program, mixes, places, workspaces, out = arguments
    work = workspaces[thread]
    lanes = lanes_in(work, LINE)
    rows, depth, height, width = out.shape
    for job in range(thread, rows * len(places), len(workspaces)):
        row, tile = divmod(job, len(places))
        scale = stack.scale[row]
        z, y, x = places[tile, 0], places[tile, 1], places[tile, 2]
        corner = stack.corner[0] + z, stack.corner[1] + y, stack.corner[2] + x
        for number in range(len(program.steps) if scale else 0):
            step = program.steps[number]
            if step["kind"] == programs.GATE:
                variance, mix = stack.band_variance[row, step["band"]], mixes[row, step["band"]]
                _gate(step, program, variance, stack.varies[row], mix, work)
            else:
                _plain_step(step, stack, row, corner, program, work)

        length = min(program.tile[2], width - x)
        for i in range(min(program.tile[0], depth - z)):
            for j in range(min(program.tile[1], height - y)):
                removed = program.result + i * program.plane + j * program.line
                at = ((row * depth + z + i) * height + y + j) * width + x
                for k in range(0, length, lanes):
                    found = load_some(work, removed + k, lanes, lanes if scale else 0)
                    store_some(out, at + k, found * scale, length - k)


@kernel
def find_removed(
    stack: Stack, program: Program, mixes: Array, places: Array, workspaces: Array, out: Array, team: Team
) -> None:
    """Write what mixes[row, band] remove from the stack's core, which `out` and the tiles at `places` cover."""
    share(team, len(workspaces), _remove_in_tiles, (stack, program, mixes, places, workspaces, out))


class Terms(NamedTuple):
    """Where a fit's program puts what each gate of each band removes: in the workspace, from its `result` on."""

    number: int  # that are made; any others are left to the prior
    size: int  # of one term, whose lines are padded to whole vectors
    stride: int
    live: Array  # (rows × tiles, slot): 1 at the samples that count, and otherwise 0; one row's may serve all
    kept: Array  # (rows × tiles, size): the same as they lie in a term; it is empty if all of a term counts
    groups: Array  # (bands,): the number of the group whose mixes each has
    shares: Array  # (bands,): the divergence, for one sample, of keeping each whole


@leaf_helper
def _add_moments_of_tiles(arguments: tuple[Stack, Program, Terms, Array, Array, Array, Array], thread: int) -> None:
    """Do one thread's share of the tiles, in its own row of the workspaces."""
    stack, program, terms, covariance, workspaces, products, slopes = arguments
    work = workspaces[thread]
    lanes = lanes_in(work, LINE)
    tiles, rows, _, _ = products.shape
    for job in range(thread, rows * tiles, len(workspaces)):
        row, tile = divmod(job, tiles)
        if not stack.scale[row]:
            continue
        own = job % len(terms.live)
        corner = stack.corner[0], stack.corner[1] + tile * program.tile[1], stack.corner[2]
        for number in range(len(program.steps)):
            step = program.steps[number]
            if step["kind"] == programs.GATE:
                band = step["band"]
                found = _gate_terms(step, program, covariance[row, band], stack.varies[row], terms.live[own], work)
                for gate in range(GATES):
                    slopes[tile, row, GATES * terms.groups[band] + gate] += terms.shares[band] * found[gate]
            else:
                _plain_step(step, stack, row, corner, program, work)

        for term in range(terms.number if terms.kept.size else 0):
            start = program.result + term * terms.stride
            for k in range(0, terms.size, lanes):
                kept = load(terms.kept, own * terms.size + k, lanes) > 0.0
                store(work, start + k, where(kept, load(work, start + k, lanes), 0.0))
        add_gram(work, program.result, terms.stride, terms.size, products[tile, row, : terms.number])


@kernel
def add_moments(
    stack: Stack,
    program: Program,
    terms: Terms,
    covariance: Array,
    work: Array,
    products: Array,
    slopes: Array,
    team: Team,
) -> None:
    """Add the Gram matrix of a tile's terms to products[tile, row], and their divergences to slopes[tile, row].

    The tiles lie one under another, from the stack's corner.
    """
    share(team, len(work), _add_moments_of_tiles, (stack, program, terms, covariance, work, products, slopes))
