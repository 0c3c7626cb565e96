"""A GPU's threads, as greenlets that take turns. Kernels run as the plain Python that they are.

Threads go last first, and so do blocks, so that nothing can rely on their order.
"""

import collections
import itertools
import math
import sys
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet

from fastnmm._kernels.cuda import collective, runtime
from fastnmm._kernels.cuda.compiler import cuda


class Memory:
    """An array as a kernel sees it. An index out of bounds, even a negative one, is an error."""

    def __init__(self, array):
        self.array, self.size, self.shape, self.dtype = array, array.size, array.shape, array.dtype

    def checked(self, index):
        assert all(isinstance(at, int | np.integer) and at >= 0 for at in (index if type(index) is tuple else [index]))
        return index

    def __getitem__(self, index):
        found = self.array[index if index == slice(0) else self.checked(index)]
        return Memory(found) if isinstance(found, np.ndarray) else found

    def __setitem__(self, index, value):
        self.array[self.checked(index)] = value

    def __len__(self):
        return len(self.array)


def uninitialised(shape, dtype):
    return Memory(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 77, dtype))


def atomic(combine):
    def update(memory, index, *values):
        old = memory[index]
        memory[index] = combine(old, *map(memory.dtype.type, values))
        return old

    return update


def triple(numbers, missing):
    return SimpleNamespace(**dict(zip("xyz", (*numbers, missing, missing), strict=False)))


def places(shape):
    """Return every index, with x changing fastest."""
    return [triple(index[::-1], 0) for index in itertools.product(*map(range, shape[::-1]))]


class Block:
    def __init__(self, shape):
        self.threads = places(shape)
        self.scheduler = getcurrent()
        self.shared = {}
        self.meetings = collections.defaultdict(dict)  # by those who meet: what each has brought
        self.arrivals = 0

    def shared_array(self, shape, dtype):
        caller = sys._getframe(1)
        place = (caller.f_code, caller.f_lineno) if shape else "scratch"
        if place not in self.shared:
            self.shared[place] = uninitialised(shape or runtime.SCRATCH_BYTES // 8, dtype)
        return self.shared[place]

    def meet(self, group, size, value=None):
        """Wait for all of a group, and return what each brought."""
        brought = self.meetings[group]
        brought[self.number] = value
        self.arrivals += 1
        if len(brought) == size:
            del self.meetings[group]
        while len(brought) < size:
            self.scheduler.switch()
        self.arrivals += 1
        return brought

    def any_in_block(self, condition=False):
        return int(any(self.meet("block", len(self.threads), condition).values()))

    def shuffle(self, source_of):
        def exchange(mask, value, distance):
            warp, lane = divmod(self.number, collective.WARP)
            brought = self.meet(warp, collective.WARP, value)
            return brought.get(warp * collective.WARP + source_of(lane, distance), value)

        return exchange

    def run(self, kernel, arguments):
        cuda.shared = SimpleNamespace(array=self.shared_array)
        cuda.syncthreads = cuda.syncthreads_or = self.any_in_block
        cuda.shfl_xor_sync = self.shuffle(lambda lane, distance: lane ^ distance)
        cuda.shfl_up_sync = self.shuffle(lambda lane, distance: lane - distance)
        cuda.shfl_down_sync = self.shuffle(lambda lane, distance: lane + distance)

        def thread():
            with np.errstate(all="ignore"):  # as on a GPU, integers wrap and floats overflow in silence
                kernel(*arguments)

        running = {number: greenlet(thread) for number in reversed(range(len(self.threads)))}
        while running:
            before = self.arrivals, len(running)
            for self.number, own in running.items():
                cuda.threadIdx, cuda.laneid = self.threads[self.number], self.number % collective.WARP
                own.switch()
            running = {number: own for number, own in running.items() if not own.dead}
            assert (self.arrivals, len(running)) != before, "threads wait for others that will never come"


def run(kernel, grid, block, arguments):
    assert 0 < math.prod(block) <= 1024
    cuda.gridDim, cuda.blockDim = triple(grid, 1), triple(block, 1)
    for cuda.blockIdx in reversed(places(grid)):
        Block(block).run(kernel, arguments)


def along_axes(count, figure):
    figures = tuple(map(figure, "xyz"[:count]))
    return figures if count > 1 else figures[0]


cuda.grid = lambda count: along_axes(
    count, lambda axis: vars(cuda.blockIdx)[axis] * vars(cuda.blockDim)[axis] + vars(cuda.threadIdx)[axis]
)
cuda.gridsize = lambda count: along_axes(count, lambda axis: vars(cuda.gridDim)[axis] * vars(cuda.blockDim)[axis])
cuda.local = SimpleNamespace(array=uninitialised)
cuda.atomic = SimpleNamespace(
    add=atomic(lambda old, value: old + value),
    max=atomic(max),
    min=atomic(min),
    cas=atomic(lambda old, expected, value: value if old == expected else old),
)
