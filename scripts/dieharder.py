"""Feed the stream's words to dieharder: `stream` in their own order, or `seeds` interleaved across consecutive seeds.

Runs every test that dieharder rates as good, with the lagged sums only at lags that line up with lanes and seeds. A
weak result gets more samples until it passes or fails. A second argument is the first seed, and any more are the
options of one test to run instead, such as `-d 200 -n 6 -p 1000`.
"""

import contextlib
import itertools
import subprocess
import sys

import numpy as np

from fastnmm._kernels.random import stream
from fastnmm._random import streams

OPTIONS = "-k 2 -Y 1 -D test_name -D ntuple -D psamples -D pvalues -D assessment"
SEEDS, WORDS = 16, 1 << 14
TESTS = [(test, 0) for test in (0, 1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 15, 16, 17, 100, 101, 102, *range(204, 210))]
TESTS += [(200, n) for n in range(1, 13)] + [(test, n) for test in (201, 202) for n in range(2, 6)]
TESTS += [(203, lag) for lag in (0, 1, 15, 31)]  # dieharder reads half a word at a time


def in_stream_order(seed):
    key = streams.new_key(seed, 0)
    for start in itertools.count(0, SEEDS * WORDS):
        stream.raw_words(key, start, words := np.empty(SEEDS * WORDS, np.uint64))
        yield words


def across_seeds(start):
    for first in itertools.count(start, SEEDS):
        words = np.empty((SEEDS, WORDS), np.uint64)
        for seed, row in enumerate(words, first):
            stream.raw_words(streams.new_key(seed, 0), 0, row)
        yield words.T.copy()


if __name__ == "__main__":
    batches = {"stream": in_stream_order, "seeds": across_seeds}[sys.argv[1]](int(*sys.argv[2:3]))
    for test in [" ".join(sys.argv[3:])] if sys.argv[3:] else [f"-d {test} -n {size}" for test, size in TESTS]:
        command = f"dieharder -g 200 {test} {OPTIONS}"
        with contextlib.suppress(BrokenPipeError), subprocess.Popen(command.split(), stdin=subprocess.PIPE) as tester:
            for batch in batches:
                tester.stdin.write(batch)
