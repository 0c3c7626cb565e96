"""Feed the stream's words to dieharder: `stream` in their own order, or `seeds` interleaved across consecutive seeds.

Runs every test that dieharder rates as good, with the lagged sums only at lags that line up with lanes and seeds. A
weak result gets more samples until it passes or fails. A second argument is the first seed, and any more are the
options of one test to run instead, such as `-d 200 -n 6 -p 1000`.
"""

import contextlib
import itertools
import subprocess
import sys

import numba
import numpy as np

from fastnmm import jit
from fastnmm._kernels.cpu import stream
from fastnmm._kernels.cpu.simd.operations import store
from fastnmm._kernels.formulas.stream import BLOCK, LANES

OPTIONS = "-k 2 -Y 1 -D test_name -D ntuple -D psamples -D pvalues -D assessment"
BLOCKS = 16  # at a time: of one seed, or the first of so many seeds

# Each test's number, and its `ntuple`.
TESTS = [(test, 0) for test in (0, 1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 15, 16, 17, 100, 101, 102, *range(204, 210))]
TESTS += [(200, n) for n in range(1, 13)]
TESTS += [(test, n) for test in (201, 202) for n in range(2, 6)]
TESTS += [(203, lag) for lag in (0, 1, 15, 31)]  # dieharder reads half a word at a time


@numba.njit
def whole_blocks(key, first_block, out):
    for row in range(len(out)):
        state = stream.seed(key, first_block + row)
        for at in range(0, BLOCK, LANES):
            state, words = stream.step(state)
            store(out[row], at, words)


def blocks_of(seed, first_block, count):
    blocks = np.empty((count, BLOCK), np.uint64)
    whole_blocks(jit.key(seed), first_block, blocks)
    return blocks


def in_stream_order(seed):
    for first_block in itertools.count(0, BLOCKS):
        yield blocks_of(seed, first_block, BLOCKS)


def across_seeds(first_seed):
    for first in itertools.count(first_seed, BLOCKS):
        yield np.stack([blocks_of(seed, 0, 1) for seed in range(first, first + BLOCKS)], axis=-1)


def main(order, seed=0, *one_test):
    batches = {"stream": in_stream_order, "seeds": across_seeds}[order](int(seed))
    tests = [" ".join(one_test)] if one_test else [f"-d {test} -n {ntuple}" for test, ntuple in TESTS]
    for test in tests:
        command = f"dieharder -g 200 {test} {OPTIONS}"
        with contextlib.suppress(BrokenPipeError), subprocess.Popen(command.split(), stdin=subprocess.PIPE) as tester:
            for batch in batches:
                tester.stdin.write(batch)


if __name__ == "__main__":
    main(*sys.argv[1:])
