"""At its real size, a call is a few launches and reads, and copies little. None of that grows with the data.

A launch costs about 10 µs, and a read makes the host wait for the GPU. The kernels are left out. Since a search steers
by its counts, those are worked out from the distribution of data in which a tenth of the means are 3.
"""

import numpy as np
import pytest
from scipy.special import ndtr

import fastnmm as nm
from fastnmm._kernels.formulas.searches import ALL_VARIANCES, COUNT, GREATEST, INSIDE, LEAST, SQUARES, VARIANCES

MB = 10**6


class Sparse:
    """What the kernels of a search would find in n values.

    Values are drawn only once a pass keeps few enough. Until then, an array holds just the ends of its window.
    """

    DRAWN = 5 * 10**6

    def __init__(self, n):
        self.n = n
        self.kernels = {"count_block": self.count, "sift_block": self.sift, "_weigh_block": self.weigh}

    def is_drawn(self, z):
        return z.size <= min(self.DRAWN, self.n - 1)

    def below(self, z, edges):
        if self.is_drawn(z):
            return np.searchsorted(z, edges)
        low, high = (0, np.inf) if z.size == self.n else z[[0, -1]]
        x = np.append(low, np.clip(edges, low, high))
        ranks = np.floor(self.n * (0.9 * (2 * ndtr(x) - 1) + 0.1 * (ndtr(x - 3) - ndtr(-x - 3))))
        return ranks[1:] - ranks[0]

    def count(self, z, constants, busy, counts):
        origin, step, bins = constants
        if isinstance(origin, float):
            edges = (origin + np.arange(bins + 1)) / step
        else:
            bits = np.uint64(origin) + (np.arange(bins + 1, dtype=np.uint64) << np.uint64(step))
            edges = np.minimum(bits, np.float64(np.inf).view(np.uint64)).view(float)
        counts[:-1] = np.diff(self.below(z, edges))

    def sift(self, z, sigmas, low, high, unit, table, kept, taken):
        below, reached = self.below(z, [low, high])
        table[:, LEAST] = low
        table[0, [COUNT, INSIDE, GREATEST, ALL_VARIANCES]] = below, reached - below, np.nextafter(high, 0), z.size
        if self.is_drawn(z):
            kept[0] = z[below:reached][: kept.shape[1]]
        elif self.is_drawn(kept[0]):
            edges = np.linspace(low, high, 100)
            ranks = np.sort(np.random.default_rng(0).uniform(below, reached, kept.shape[1]))
            kept[0] = np.interp(ranks, self.below(z, edges), edges)
        else:
            kept[0, [0, -1]] = low, high

    def weigh(self, z, sigmas, low, high, bins, unit, scales, table):
        origin, width, count = bins
        edges = np.clip((origin + np.arange(count + 1)) * width, low, high)
        counts = np.diff(self.below(z, edges))
        table[:count, COUNT] = counts
        squares = counts * ((edges[:-1] + edges[1:]) / 2) ** 2
        if self.is_drawn(z):
            squares = np.diff(np.append(0, np.cumsum(z * z))[self.below(z, edges)])
        table[:count, SQUARES] = squares * scales[0]
        table[:count, VARIANCES] = counts * scales[1]


def assert_within(used, launches, reads, bytes_read, library_calls=0, bytes_sent=0):
    assert 0 < used.launches <= launches
    assert used.library_calls <= library_calls
    assert used.reads <= reads
    assert used.bytes_read <= bytes_read
    assert used.bytes_sent <= bytes_sent


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [10**3, 10**9])
def test_maps_and_sums(traffic, n, dtype):
    z = traffic.cp.empty(n, dtype)
    assert_within(traffic(lambda: nm.soft_threshold(z, 1)), launches=1, reads=0, bytes_read=0)
    zero = {"add_segments": lambda *arguments: arguments[-1].fill(0)}
    assert_within(traffic(lambda: nm.soft_sure(z, 1, 1), **zero), launches=2, reads=1, bytes_read=8)
    assert_within(traffic(lambda: nm.james_stein(z, 1), **zero), launches=3, reads=1, bytes_read=8)


def test_a_strided_array_is_copied_in_a_fixed_number_of_pieces(traffic):
    z = traffic.cp.zeros(2 * 10**8, np.float32)[::2]
    assert_within(traffic(lambda: nm.soft_threshold(z, 1)), launches=32, reads=0, bytes_read=0, library_calls=32)


@pytest.mark.parametrize("n", [10**6, 10**8, 10**9])
def test_the_exact_search(traffic, n):
    z = traffic.cp.empty(n)
    used = traffic(lambda: nm.sure_threshold(z, 1), **Sparse(n).kernels)
    assert used.launches >= (4 if n > 10**6 else 2), "many survivors are thinned out on the GPU"
    assert_within(used, launches=20, reads=20, bytes_read=MB, library_calls=30)


@pytest.mark.parametrize("n", [10**6, 10**8])
def test_the_search_with_a_sigma_each(traffic, n):
    z = traffic.cp.empty(n)
    sigma = traffic.cp.zeros(n)
    sigma[0] = 1
    used = traffic(lambda: nm.sure_threshold(z, sigma), **Sparse(n).kernels)
    assert_within(used, launches=20, reads=20, bytes_read=MB, library_calls=30)


@pytest.mark.parametrize("n", [10**6, 10**8, 10**9])
def test_the_median(traffic, n):
    z = traffic.cp.empty(n)
    used = traffic(lambda: nm.estimate_sigma(z), **Sparse(n).kernels)
    assert_within(used, launches=6, reads=7, bytes_read=MB, library_calls=10)


@pytest.mark.parametrize("rows", [1, 10**5])
def test_many_rows(traffic, rows):
    z = traffic.cp.empty((rows, 1000))
    zero = {"search_short_rows": lambda *arguments: arguments[-1].fill(0)}
    used = traffic(lambda: nm.sure_threshold(z, 1, axis=1), **zero)
    assert_within(used, launches=1, reads=1, bytes_read=16 * rows)
    used = traffic(lambda: nm.sure_shrink(z, 1, axis=1), **zero)
    assert_within(used, launches=2, reads=1, bytes_read=16 * rows, bytes_sent=8 * rows)


def test_draws_and_maxima(traffic):
    nm.normal(1, device="cuda")  # which copies the quantile's table over, once
    assert_within(traffic(lambda: nm.normal(1e9, device="cuda")), launches=1, reads=0, bytes_read=0)
    for n, size in (1e9, 1), (1e3, 10**6):
        used = traffic(lambda n=n, size=size: nm.gaussian_max(n, size=size, device="cuda"))
        assert_within(used, launches=1, reads=1, bytes_read=8 * size, library_calls=2)
    used = traffic(lambda: nm.gaussian_max(1e12, device="cuda"))  # in pieces, only so that Ctrl-C can stop it
    assert_within(used, launches=8, reads=8, bytes_read=64, library_calls=16)
