"""The tally of a block into the cells of empirical Bayes.

Each block of threads fills a small hash table in shared memory, and adds that to a large one. The terms lie between 0
and 1, and are added as integers, so the sums do not depend on the order in which threads come.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.loops import Operands, Reader
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch
from fastnmm._kernels.formulas.bayes_cells import LEAST_SIGMA, NO_ROW, ROWS, is_invalid, locate, log_over_base
from fastnmm._kernels.formulas.primitives import maximum
from fastnmm._types import Array, Floats, Integers

TERMS = 7
ONE = 2.0**32  # as an integer, which leaves room to add the 2³¹ elements of the longest block
TALLIED = 1 << 17  # elements that one block of threads takes
SHARED_SLOTS = 512  # which take 32 kB
SHARED_PROBES = 4
SLOTS = 1 << 18  # of the large table, which is given up once it is half full
FARTHEST_COLUMN = 2.0**47  # that fits in a key
AT_ONCE = 1 << 22  # sigmas that are searched at a time


class CellSums(NamedTuple):
    rows: Integers
    columns: Integers
    sums: Floats  # of 1, u, u², u³, v, uv and v², for the place u across a cell and the log v of sigma over its base
    valid: bool


def _slot_of(keys: Array, key: np.int64, probes: int, claimed: Array) -> int:
    """Return a key's slot, claiming an empty one if need be, or −1 if none is found. No cell has the key 0."""
    for probe in range(probes):
        slot = int(key // ROWS + 251 * (key % ROWS) + probe * (probe + 1) // 2) & (keys.size - 1)
        held = keys[slot]
        if held == 0:
            held = cuda.atomic.cas(keys, slot, 0, key)
            if held == 0:
                cuda.atomic.add(claimed, 0, 1)
        if held == 0 or held == key:
            return slot
        if claimed[0] > keys.size // 2:
            break
    return -1


def _terms(u: float, v: float) -> tuple[float, float, float, float, float, float, float]:
    return 1.0, u, u * u, u * u * u, v, u * v, v * v


@functools.cache
def _tally_kernel(read: Reader) -> Kernel:
    def tally(
        z: Array,
        operands: Operands,
        floor: float,
        unit: float,
        terms_used: int,
        keys: Array,
        sums: Array,
        claimed: Array,
        invalid: Array,
    ) -> None:
        start = cuda.blockIdx.x * TALLIED
        if start >= z.size:
            return
        own_keys = cuda.shared.array(SHARED_SLOTS, np.int64)
        own_sums = cuda.shared.array((SHARED_SLOTS, TERMS), np.uint64)
        own_claimed = cuda.shared.array(1, np.int32)
        for slot in range(cuda.threadIdx.x, SHARED_SLOTS, cuda.blockDim.x):
            own_keys[slot] = own_claimed[0] = 0
            for term in range(TERMS):
                own_sums[slot, term] = 0
        cuda.syncthreads()

        for i in range(start + cuda.threadIdx.x, min(start + TALLIED, z.size), cuda.blockDim.x):
            value, sigma = np.float64(z[i]), read(operands, i)[0]
            if is_invalid(value, sigma):
                invalid[0] = 1
            row, column, u, sigma = locate(value, maximum(floor, sigma), unit)
            if row == NO_ROW:
                continue
            if abs(column) >= FARTHEST_COLUMN:
                cuda.atomic.max(claimed, 0, SLOTS)
                continue
            key = np.int64(column) * ROWS + row
            terms = _terms(u, log_over_base(sigma) if terms_used == TERMS else 0.0)
            own_slot = _slot_of(own_keys, key, SHARED_PROBES, own_claimed)
            slot = _slot_of(keys, key, SLOTS, claimed) if own_slot < 0 else -1
            for term in range(terms_used):
                if own_slot >= 0:
                    cuda.atomic.add(own_sums, (own_slot, term), np.uint64(terms[term] * ONE + 0.5))
                elif slot >= 0:
                    cuda.atomic.add(sums, (slot, term), np.uint64(terms[term] * ONE + 0.5))
        cuda.syncthreads()

        for own_slot in range(cuda.threadIdx.x, SHARED_SLOTS, cuda.blockDim.x):
            slot = _slot_of(keys, own_keys[own_slot], SLOTS, claimed) if own_keys[own_slot] else -1
            for term in range(terms_used if slot >= 0 else 0):
                cuda.atomic.add(sums, (slot, term), own_sums[own_slot, term])

    return tally


def tally(z: Array, sigma: Array | float, sigma_varies: bool, floor: float, unit: float) -> CellSums | None:
    """Return the cells of a block, or None if they are too many or too far out. No sigma counts as below `floor`."""
    cupy = runtime.cupy()
    keys = cupy.zeros(SLOTS, np.int64)
    sums = cupy.zeros((SLOTS, TERMS), np.uint64)
    claimed, invalid = cupy.zeros((2, 1), np.int32)
    read, operands = loops.served((sigma,), z.size)
    terms_used = TERMS if sigma_varies else 4
    threads = -(-z.size // TALLIED) * THREADS
    launch(_tally_kernel(read), threads, z.reshape(-1), operands, floor, unit, terms_used, keys, sums, claimed, invalid)
    if int(claimed[0]) > SLOTS // 2:
        return None

    slots = cupy.flatnonzero(keys)
    slots = slots[keys[slots].argsort()]  # threads claim slots in no fixed order
    columns, rows = np.divmod(keys[slots].get(), ROWS)
    return CellSums(rows, columns, sums[slots].get() / ONE, not invalid[0])


def least_sigma(sigmas: Array) -> float:
    """Return the least sigma that is not 0, or infinity if there is none."""
    parts = (sigmas.reshape(-1)[start : start + AT_ONCE] for start in range(0, sigmas.size, AT_ONCE))
    return min(float(np.where(part >= LEAST_SIGMA, part, math.inf).min()) for part in parts)
