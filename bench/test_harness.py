"""The benchmark's own measures can fail."""

import numpy as np

from bench.table import MB, Race
from bench.test_speed import peak_memory


def test_a_temporary_copy_shows_in_the_memory_figure():
    z = np.ones(10 * MB // 8)

    def through_a_copy(out=None):
        return np.negative(z.copy(), out=out)

    def directly(out=None):
        return np.negative(z, out=out)

    assert peak_memory(Race(through_a_copy, directly, into=through_a_copy)) >= 10 * MB
    assert peak_memory(Race(directly, directly, into=directly)) < MB
