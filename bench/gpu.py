"""Races on a GPU, against CuPy, PyTorch and JAX on the same one, and against our own CPU code on every core.

`python -m bench.gpu [WORDS] [--scale 0.01]` runs the rows whose names hold those words. The data is already on the GPU,
and the clock stops after a synchronisation. It exits with 1 if a row at full size is below its floor. The full sizes
need about 60 GB on the GPU, for the peers' temporaries.
"""

import argparse
import math
import os
import sys
import time
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the memory
os.environ.setdefault("JAX_ENABLE_X64", "true")

import cupy as cp
import jax
import torch

ROUNDS = 5
ROWS = []


class Row(NamedTuple):
    work: str
    size: int
    floor: float
    goal: float
    prepare: object  # takes a size, checks our answer, and returns our call and a dict of the peers'


def row(work, size, floor, goal):
    return lambda prepare: ROWS.append(Row(work, size, floor, goal, prepare))


def sparse(n):
    z = nm.normal(n, rng=0, device="cuda")
    z[::10] += 3
    return z


def generators(n):
    """Return a call for each library that draws n float64 normals."""
    in_jax = jax.jit(lambda key: jax.random.normal(key, (n,), np.float64))
    return {
        "CuPy": lambda: cp.random.standard_normal(n),
        "PyTorch": lambda: torch.randn(n, dtype=torch.float64, device="cuda"),
        "JAX": lambda: in_jax(jax.random.key(0)),
    }


@row("gaussian_max", 10**9, 3, 15)
def _(n):
    assert nm.gaussian_max(n, rng=0, device="cuda") == nm.gaussian_max(n, rng=0)
    peers = {name: lambda draw=draw: draw().max() for name, draw in generators(n).items()}
    fused = jax.jit(lambda key: jax.random.normal(key, (n,), np.float64).max())
    return lambda: nm.gaussian_max(n, rng=0, device="cuda"), peers | {"JAX": lambda: fused(jax.random.key(0))}


@row("normal", 10**9, 0.7, 2)
def _(n):
    assert_array_equal(nm.normal(n, rng=0, device="cuda").get(), nm.normal(n, rng=0))
    return lambda: nm.normal(n, rng=0, device="cuda"), generators(n)


@row("soft_threshold", 10**9, 0.8, 0.95)
def _(n):
    z = sparse(n)
    assert (nm.soft_threshold(z, 1) == z - z.clip(-1, 1)).all()
    return lambda: nm.soft_threshold(z, 1), {"a copy": z.copy}


@row("soft_sure", 10**9, 0.8, 1.1)
def _(n):
    z = sparse(n)
    in_jax = jax.numpy.from_dlpack(z)
    sure = jax.jit(lambda z: z.size + (jax.numpy.minimum(z * z, 1) - 2 * (abs(z) <= 1)).sum())
    assert_allclose(nm.soft_sure(z, 1, 1), float(sure(in_jax)), rtol=1e-9)
    return lambda: nm.soft_sure(z, 1, 1), {"the expression under jax.jit": lambda: sure(in_jax)}


@row("sure_threshold", 10**9, 8, 25)
def _(n):
    z = sparse(n)

    def by_sorting():
        squares = cp.sort(z * z)
        below = cp.arange(1, n + 1)
        return math.sqrt(float(squares[(squares.cumsum() + (n - below) * squares - 2 * below).argmin()]))

    ours = nm.sure_threshold(z, 1)
    assert ours.threshold == nm.sure_threshold(z.get(), 1).threshold
    assert_allclose(nm.soft_sure(z, by_sorting(), 1), ours.sure, atol=3 + 1e-9 * n)
    return lambda: nm.sure_threshold(z, 1), {"CuPy's sort, cumsum and argmin": by_sorting}


@row("simulate_risk of james_stein", 10**9, 3, 10)
def _(size):
    n = 1000
    replicates = size // n
    mu = np.linspace(-1, 1, n)

    def vectorised():
        means = cp.asarray(mu)
        z = means + cp.random.standard_normal((replicates, n))
        z *= cp.maximum(1 - (n - 2) / (z * z).sum(axis=1, keepdims=True), 0)
        return float(((z - means) ** 2).sum(axis=1).mean())

    def ours():
        return nm.simulate_risk(nm.james_stein, mu, 1, replicates=replicates, rng=0, device="cuda")

    result = ours()
    assert abs(result.risk - vectorised()) < 8 * result.stderr
    return ours, {"vectorised CuPy": vectorised}


def against_the_cpu(call, data):
    on_host = data.get()
    assert_allclose(call(data).get(), call(on_host), rtol=0, atol=1e-3)
    return lambda: call(data), {"ours on every core": lambda: call(on_host)}


@row("posterior_mean", 10**9, 5, 20)
def _(n):
    return against_the_cpu(lambda z: nm.posterior_mean(z, 1), sparse(n))


def picture(pixels):
    side = math.isqrt(pixels)
    waves = cp.sin(cp.arange(side, dtype=np.float32) / 20)
    return 3 * cp.sign(waves[:, None] * waves) + nm.normal((side, side), rng=0, dtype=np.float32, device="cuda")


@row("a fitted Denoiser", 4096**2, 5, 20)
def _(pixels):
    x = picture(pixels)
    return against_the_cpu(nm.fit_denoiser(x), x)


@row("denoise", 16384**2, 5, 20)
def _(pixels):
    return against_the_cpu(nm.denoise, picture(pixels))


def best_time(call):
    """Return the least seconds of several calls, after one that may compile."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        jax.block_until_ready(call())
        cp.cuda.Device().synchronize()
        times.append(time.perf_counter() - started)
    cp.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()

    print(torch.cuda.get_device_name(), f"and {os.cpu_count()} cores\n")
    print("| work | values | time | strongest peer | ratio | floor | goal |\n" + "| --- " * 7 + "|")
    is_below_floor = False
    for work, size, floor, goal, prepare in ROWS:
        if all(word in work for word in options.words):
            size = int(size * options.scale)
            ours, peers = prepare(size)
            seconds = best_time(ours)
            peer_seconds, peer = min((best_time(call), name) for name, call in peers.items())
            ratio = peer_seconds / seconds
            print(f"| {work} | {size:.3g} | {1e3 * seconds:.3g} ms | {peer} | {ratio:.3g}× | {floor} | {goal} |")
            is_below_floor |= options.scale == 1 and ratio < floor
            del ours, peers
    return is_below_floor


if __name__ == "__main__":
    sys.exit(main())
