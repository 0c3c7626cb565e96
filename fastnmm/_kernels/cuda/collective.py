"""What the threads of a block work out together, in a fixed order. Every thread of the block must make each call.

A block is a line of whole warps. They exchange their results in the shared memory that every launch provides, which an
array of length 0 names: numba cannot link a function that declares its own into a kernel by two paths.
"""

from collections.abc import Callable

import numpy as np

from fastnmm._kernels.cuda.runtime import cuda
from fastnmm._kernels.formulas.primitives import maximum, minimum

WARP = 32  # threads that can read each other's registers
ALL_LANES = 0xFFFFFFFF


def _reduction(combine: Callable[[float, float], float]) -> Callable[[float], float]:
    def reduce_block(value: float) -> float:
        of_warps = cuda.shared.array(0, np.float64)
        distance = 1
        while distance < WARP:
            value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, distance))
            distance *= 2
        cuda.syncthreads()  # the last call's results have been read
        if cuda.laneid == 0:
            of_warps[cuda.threadIdx.x // WARP] = value
        cuda.syncthreads()

        result: float = of_warps[0]
        for warp in range(1, cuda.blockDim.x // WARP):
            result = combine(result, of_warps[warp])
        return result

    return reduce_block


block_sum = _reduction(lambda left, right: left + right)
block_min = _reduction(minimum)
block_max = _reduction(maximum)


def compensated_block_sum(high: float, low: float) -> tuple[float, float]:
    """Return the sum of the threads' high + low, none of them negative, to twice the precision of a float."""
    rounder = 2 * block_sum(high)
    leading = (high + rounder) - rounder  # these have no digits below the sum's last, so they add up exactly
    return block_sum(leading), block_sum((high - leading) + low)


def sum_before(term: float) -> float:
    """Return the sum of the terms of the threads before this one."""
    of_warps = cuda.shared.array(0, np.float64)
    distance = 1
    while distance < WARP:
        earlier = cuda.shfl_up_sync(ALL_LANES, term, distance)
        term += earlier if cuda.laneid >= distance else 0.0
        distance *= 2
    in_warp = cuda.shfl_up_sync(ALL_LANES, term, 1)
    cuda.syncthreads()  # the last call's results have been read
    if cuda.laneid == WARP - 1:
        of_warps[cuda.threadIdx.x // WARP] = term
    cuda.syncthreads()

    before: float = in_warp if cuda.laneid else 0.0
    for warp in range(cuda.threadIdx.x // WARP):
        before += of_warps[warp]
    return before
