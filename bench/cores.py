"""Time each large call on 1, 2, 4, ... cores. The floors are for 16, and are judged only where there are that many."""

import argparse
import functools
import math
import re
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
import pywt

import fastnmm as nm
from bench.peers.thresholds import _soft_threshold_loop, soft_sure_in_prange
from bench.report import DOCS, _machine, _markdown
from bench.rows.random import own_james_stein, own_threshold, sparse_means
from bench.table import sparse
from fastnmm._engine import tasks

JUDGED_ON = 16  # cores
SPEED_UP_FLOOR = 8  # over one core, of a large call that is not bound by memory
PRANGE_FLOOR = 0.9  # the time of a `prange` loop over ours, for thresholds and sums

LEAST_SECONDS = 0.3  # for which each call is repeated
PAUSE = 0.06  # seconds, since OpenMP's threads spin after a loop


class Row(NamedTuple):
    name: str
    call: Callable  # takes `workers`
    must_scale: bool = True  # False if it is small, is bound by memory, or is a user's Python
    prange: Callable | None = None


def row(name, function, *arguments, must_scale=True, prange=None, **options):
    return Row(name, functools.partial(function, *arguments, **options), must_scale and not prange, prange)


def thresholds(scale):
    z = sparse(int(1e8 * scale))
    out = np.zeros_like(z)
    tenth, hundredth = z[: z.size // 10], z[: z.size // 100]
    for size, part in ("10⁸", z), ("10⁶", hundredth):
        into = out[: part.size]
        loop = functools.partial(_soft_threshold_loop, part, 1.0, into)
        yield row(f"`soft_threshold`, {size}", nm.soft_threshold, part, 1.0, out=into, prange=loop)
    yield row("`soft_sure`, 10⁸", nm.soft_sure, z, 1.0, 1.0, prange=lambda: soft_sure_in_prange(z, 1.0, 1.0))
    for size, part in ("10⁸", z), ("10⁷", tenth), ("10⁶", hundredth):
        yield row(f"`sure_threshold`, {size}", nm.sure_threshold, part, 1.0, must_scale=part is z)
    yield row("`sure_threshold`, 10⁴ rows of 10³", nm.sure_threshold, in_rows(tenth), 1.0, axis=1)
    yield row("`sure_threshold`, 10⁷, a sigma each", nm.sure_threshold, tenth, 0.5 + abs(nm.normal(tenth.size, rng=1)))
    yield row("`estimate_sigma`, 10⁸", nm.estimate_sigma, z, must_scale=False)
    yield row("`posterior_mean`, 10⁸", nm.posterior_mean, z, 1.0, out=out)
    yield row("`posterior_mean`, 300 rows of 10³", nm.posterior_mean, in_rows(z[: int(3e5 * scale)]), 1.0, axis=1)
    yield row("`normal`, 10⁸", nm.normal, out=out, rng=0, must_scale=False)


def in_rows(z):
    return z[: z.size // 1000 * 1000].reshape(-1, 1000)


def simulations(scale):
    def simulation(name, estimator, replicates, n=1000, **options):
        options |= {"replicates": math.ceil(replicates * scale), "rng": 0}
        return row(f"`simulate_risk` of {name}", nm.simulate_risk, estimator, sparse_means(n), 1, **options)

    yield row("`gaussian_max`, 10⁹", nm.gaussian_max, int(1e9 * scale), rng=0)
    options = {"autocov": 0.9 ** np.arange(10**5), "size": math.ceil(200 * scale), "rng": 0}
    yield row("`correlated_max`, 200 series of 10⁵", nm.correlated_max, **options)
    yield simulation("`james_stein`, 10⁵ × 10³", nm.james_stein, 1e5)
    yield simulation("`sure_shrink`, 10⁵ × 10³", nm.sure_shrink, 1e5)
    yield simulation("`posterior_mean`, 300 × 10³", nm.posterior_mean, 300)
    yield simulation("your `njit` estimator, 10⁶ × 10³", own_james_stein, 1e6)
    yield simulation("your `njit` estimator, 10⁷ × 10", own_james_stein, 1e7, n=10)
    yield simulation("your Python estimator, 2·10⁴ × 10³", own_threshold, 2e4, must_scale=False)


def denoising(scale):
    scene = np.tile(pywt.data.camera(), (math.ceil(8 * scale), 8)).astype(np.float32)
    image = scene + nm.normal(scene.shape, sigma=25, rng=0, dtype=np.float32)
    counts = np.random.default_rng(0).poisson(scene / 8).astype(np.float32) * 8
    patches = image.reshape(-1, 64, 64, 64).swapaxes(1, 2).reshape(-1, 64, 64)[: math.ceil(1024 * scale)].copy()
    yield row("`denoise`, 512²", nm.denoise, image[:512, :512], must_scale=False)
    yield row("`denoise`, 4096²", nm.denoise, image)
    yield row("`denoise`, 4096² of photon counts", nm.denoise, counts)
    yield row('`denoise(method="sure")`, 4096²', nm.denoise, image, method="sure")
    yield row("`denoise`, 256³", nm.denoise, image.reshape(-1, 256, 256))
    yield row("`denoise`, 1024 images of 64²", nm.denoise, patches, axes=(1, 2))


def best_time(call):
    time.sleep(PAUSE)
    times = []
    while len(times) < 2 or sum(times) < LEAST_SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def shortfall(row, times, over_prange):
    """Return how a row misses its floor, or None. `times` is keyed by the number of cores."""
    if JUDGED_ON not in times:
        return None
    if row.must_scale and times[1] / times[JUDGED_ON] < SPEED_UP_FLOOR:
        return f"{row.name} is {times[1] / times[JUDGED_ON]:.1f} times as fast on {JUDGED_ON} cores as on one"
    if row.prange and over_prange < PRANGE_FLOOR:
        return f"{row.name} has {over_prange:.2f} of the speed of a prange loop on {JUDGED_ON} cores"
    return None


def measure(row, cores):
    """Return the row's cells in the table, and its `shortfall`."""
    times = {count: best_time(functools.partial(row.call, workers=count)) for count in cores}
    over_prange = None
    if row.prange:
        count = min(cores[-1], JUDGED_ON)
        numba.set_num_threads(count)
        over_prange = best_time(row.prange) / times[count]
    cells = [row.name, *(f"{1e3 * each:.4g}" for each in times.values()), f"{times[1] / times[cores[-1]]:.1f}×"]
    return [*cells, f"{over_prange:.2f}×" if row.prange else ""], shortfall(row, times, over_prange)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the rows whose names have all of these")
    parser.add_argument("--scale", type=float, default=1, help="use this share of the data, and judge nothing")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the table in docs/performance.md")
    options = parser.parse_args()
    if options.write_docs and (options.words or options.scale != 1):
        parser.error("--write-docs needs every row, at its full size")

    cores = [2**power for power in range(tasks.thread_count(None).bit_length())]
    heading = ["call", *(f"ms on {count}" for count in cores), "speed-up", "against `prange`"]
    print(_markdown(heading, []), flush=True)
    rows, shortfalls = [], []
    for subject in thresholds, simulations, denoising:
        for each in subject(options.scale):
            if all(word in each.name for word in options.words):
                cells, missed = measure(each, cores)
                print(f"| {' | '.join(cells)} |", flush=True)
                rows.append(cells)
                shortfalls += [missed] if missed else []

    if options.write_docs:
        page = DOCS / "performance.md"
        table = f"<!-- cores -->\n{_machine()}\n\n{_markdown(heading, rows)}\n<!-- end -->"
        text, found = re.subn(r"(?s)<!-- cores -->.*?<!-- end -->", lambda _: table, page.read_text(encoding="utf-8"))
        if not found:
            sys.exit(f"{page} has no place marked for the table")
        page.write_text(text, encoding="utf-8")
    if JUDGED_ON not in cores or options.scale != 1:
        print(f"No floor was judged: that takes {JUDGED_ON} cores, and the full size.")
    elif shortfalls:
        sys.exit("\n".join(["Below the floor:", *shortfalls]))


if __name__ == "__main__":
    main()
