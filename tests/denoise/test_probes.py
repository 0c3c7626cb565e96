"""The compiled probes against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastnmm._kernels.cpu.wavelet import probes


@pytest.mark.parametrize("length", [2, 3, 64, 513])
def test_median_steps_at_any_scale(rng, length):
    lines = rng.standard_normal((40, length)).round(1) * np.logspace(-300, 307, 40)[:, None]
    lines[rng.random(lines.shape) < 0.1] = np.nan
    lines[0] = 7
    steps = np.zeros(len(lines))
    assert probes.median_steps(lines, steps)
    for line, step in zip(lines, steps, strict=True):
        sizes = np.abs(np.diff(line / 2))
        sizes = np.sort(sizes[sizes > 0])
        assert step <= sizes[sizes.size // 2] < 2 * step if sizes.size else step == 0


def test_alternation_is_that_of_the_signs_of_second_differences(rng):
    lines = rng.standard_normal((200, 5000)) + np.linspace(0, 0.6, 200)[:, None] * (-1) ** np.arange(5000)
    lines[rng.random(lines.shape) < 0.01] = np.nan
    signs = np.nan_to_num(np.sign(np.diff(lines, 2)))
    sums = [np.vecdot(signs[:, lag:], signs[:, :-lag]) * (-1) ** lag for lag in probes.LAGS]
    found = np.arange(200) != 199  # a row that is ruled out stays so
    expected = found & (np.min(sums, axis=0) > probes.LEAST_ALTERNATION * signs.shape[1])
    assert 50 < probes.keep_alternating(lines, found) == expected.sum() < 150
    assert_array_equal(found, expected)
