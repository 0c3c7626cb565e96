"""The tally of a block into the cells of empirical Bayes.

Each block of threads fills a small hash table in shared memory, and adds that to a large one. The terms lie between 0
and 1, and are added as integers, so the sums do not depend on the order in which threads come.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.collective import block_min
from fastnmm._kernels.cuda.loops import Operands, Reader
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch
from fastnmm._kernels.formulas import bayes_cells
from fastnmm._kernels.formulas.bayes_cells import LEAST_SIGMA, NO_ROW, ROWS, is_invalid, locate, log_over_base
from fastnmm._kernels.formulas.primitives import maximum
from fastnmm._types import Array

TERMS = 7  # see `bayes_cells.moments`
FAR_COLUMN = TERMS  # a last word of the large table, for a column that its key cannot give back
ONE = 2.0**32  # as an integer, which leaves room to add the 2³¹ elements of the longest block
TALLIED = 1 << 15  # elements that one block of threads takes
SHARED_SLOTS = 512  # which take 32 kB
SHARED_PROBES = 4
SLOTS = 1 << 19  # of the large table, which is given up once it is half full
COLUMN_BITS = 47  # that fit in a key
MIXER = 0x9E3779B1  # scatters the bits that do not
CLAIMED, INVALID, FIRST_SLOT = range(3)  # a table's log: how many slots are claimed, a flag, and then those slots
OWN_LOG = FIRST_SLOT + SHARED_SLOTS
BLOCKS_A_PROCESSOR = 8  # which fill it


def _slot_of(keys: Array, key: np.int64, probes: int, log: Array) -> int:
    """Return a key's slot, claiming an empty one if need be, or −1 if none is found. No cell has the key 0."""
    for probe in range(probes):
        slot = int(key // ROWS + 251 * (key % ROWS) + probe * (probe + 1) // 2) & (keys.size - 1)
        held = keys[slot]
        if held == 0 and log[CLAIMED] <= keys.size // 2:
            held = cuda.atomic.cas(keys, slot, 0, key)
            if held == 0:
                log[FIRST_SLOT + cuda.atomic.add(log, CLAIMED, 1)] = slot
                return slot
        if held == key or held == 0:
            return slot if held else -1
    return -1


def _terms(u: float, v: float) -> tuple[float, float, float, float, float, float, float]:
    return 1.0, u, u * u, u * u * u, v, u * v, v * v


@functools.cache
def _tally_kernel(read: Reader) -> Kernel:
    def tally(
        z: Array, operands: Operands, grid: tuple[float, float, int], keys: Array, sums: Array, log: Array
    ) -> None:
        floor, unit, terms_used = grid
        own_keys = cuda.shared.array(SHARED_SLOTS, np.int64)
        own_sums = cuda.shared.array((SHARED_SLOTS, TERMS), np.uint64)
        own_log = cuda.shared.array(OWN_LOG, np.int32)
        for slot in range(cuda.threadIdx.x, SHARED_SLOTS, cuda.blockDim.x):
            own_keys[slot] = own_log[CLAIMED] = 0
            for term in range(TERMS):
                own_sums[slot, term] = 0
        cuda.syncthreads()

        start = cuda.blockIdx.x * TALLIED
        for i in range(start + cuda.threadIdx.x, min(start + TALLIED, z.size), cuda.blockDim.x):
            value, sigma = np.float64(z[i]), read(operands, i)[0]
            if is_invalid(value, sigma):
                log[INVALID] = 1
            row, place, u, sigma = locate(value, maximum(floor, sigma), unit)
            if row == NO_ROW:
                continue
            column = np.int64(place)
            beyond = abs(column) >> COLUMN_BITS
            key = (column + beyond * MIXER) * ROWS + row
            terms = _terms(u, log_over_base(sigma) if terms_used == TERMS else 0.0)
            own_slot = -1 if beyond else _slot_of(own_keys, key, SHARED_PROBES, own_log)
            slot = _slot_of(keys, key, SLOTS, log) if own_slot < 0 else -1
            if beyond and slot >= 0:
                sums[slot, FAR_COLUMN] = np.uint64(column)
            for term in range(TERMS):
                if term < terms_used and own_slot >= 0:
                    cuda.atomic.add(own_sums, (own_slot, term), np.uint64(terms[term] * ONE + 0.5))
                elif term < terms_used and slot >= 0:
                    cuda.atomic.add(sums, (slot, term), np.uint64(terms[term] * ONE + 0.5))
        cuda.syncthreads()

        for claim in range(cuda.threadIdx.x, own_log[CLAIMED], cuda.blockDim.x):
            own_slot = own_log[FIRST_SLOT + claim]
            slot = _slot_of(keys, own_keys[own_slot], SLOTS, log)
            for term in range(terms_used if slot >= 0 else 0):
                cuda.atomic.add(sums, (slot, term), own_sums[own_slot, term])

    return tally


def cells_of(z: Array, sigma: Array | float, sigma_varies: bool, floor: float, unit: float) -> Iterator[Array]:
    """Yield the cells of a one-row block. If they are too many, it is taken a half at a time."""
    cupy = runtime.cupy()
    keys = cupy.zeros(SLOTS, np.int64)
    sums = cupy.zeros((SLOTS, TERMS + 1), np.uint64)
    log = cupy.zeros(FIRST_SLOT + SLOTS, np.int32)
    read, operands = loops.served((sigma,), z.size)
    grid = floor, unit, TERMS if sigma_varies else 4
    launch(_tally_kernel(read), -(-z.size // TALLIED) * THREADS, z.reshape(-1), operands, grid, keys, sums, log)
    claimed, invalid = log[:FIRST_SLOT].tolist()
    if invalid:
        raise bayes_cells.InvalidElementError
    if claimed > SLOTS // 2:
        del keys, sums, log
        for half in np.s_[:, : z.size // 2], np.s_[:, z.size // 2 :]:
            yield from cells_of(z[half], sigma[half] if np.size(sigma) > 1 else sigma, sigma_varies, floor, unit)  # type: ignore[index]
        return

    slots = log[FIRST_SLOT : FIRST_SLOT + claimed]
    keys, sums = keys[slots].get(), sums[slots].get()
    order = np.argsort(keys)  # threads claim slots in no fixed order
    keys, sums = keys[order], sums[order]
    columns = np.where(sums[:, FAR_COLUMN], sums[:, FAR_COLUMN].astype(np.int64), keys // ROWS)
    base, width = bayes_cells.base_and_width(keys % ROWS, unit)
    moments = bayes_cells.moments(sums.T / ONE, columns * width, width, base)
    yield np.column_stack([np.zeros((claimed, bayes_cells.Z)), *moments, keys % ROWS, columns])


def _least_sigmas(sigma: Array, least: Array) -> None:
    lowest = math.inf
    for i in range(cuda.grid(1), sigma.size, cuda.gridsize(1)):
        value = np.float64(sigma[i])
        lowest = value if LEAST_SIGMA <= value < lowest else lowest
    lowest = block_min(lowest)
    if cuda.threadIdx.x == 0:
        least[cuda.blockIdx.x] = lowest


def least_sigma(sigma: Array) -> float:
    """Return the least sigma that is not 0, or infinity if there is none."""
    least = runtime.cupy().empty(BLOCKS_A_PROCESSOR * runtime.multiprocessors())
    launch(_least_sigmas, least.size * THREADS, sigma.reshape(-1), least)
    return float(least.get().min())
