"""Races on a GPU, against CuPy, PyTorch and JAX on the same one.

The data is already on the GPU unless a row says otherwise, and the clock stops after a synchronisation. Each row checks
its answer first. One that raises is left out, and the rest go on. The peers' temporaries need about 60 GB. To measure
on one machine and write the docs on another, give `--save FILE` on the first, and `--load FILE --write-docs` on the
second.
"""

import argparse
import functools
import importlib
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pywt
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from bench import pages

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the memory
os.environ.setdefault("JAX_ENABLE_X64", "true")

cp = jax = torch = None  # imported only to measure, so that saved figures can be read anywhere

LEAST_SECONDS = 0.2  # for which a call is repeated, and at least three times
ROWS = []


class Row(NamedTuple):
    name: str
    prepare: Callable  # checks our answer, and returns our call and a dict of the peers'
    ratio: float | None  # the floor of the strongest peer's time over ours,
    seconds: float | None  # or the longest that ours may take


def row(name, *arguments, ratio=None, seconds=None):
    def add(prepare):
        ROWS.append(Row(name, functools.partial(prepare, *arguments), ratio, seconds))
        return prepare

    return add


def sparse(*shape):
    z = nm.normal(shape, rng=0, device="cuda")
    z[..., ::10] += 3
    return z


def sigmas(n):
    return 0.5 + abs(nm.normal(n, rng=1, device="cuda"))


def generators(n):
    """Return a call for each library that draws n float64 normals."""
    in_jax = jax.jit(lambda key: jax.random.normal(key, (n,), np.float64))
    generator = cp.random.default_rng(0)
    return {
        "CuPy's `default_rng`": lambda: generator.standard_normal(n),
        "PyTorch": lambda: torch.randn(n, dtype=torch.float64, device="cuda"),
        "JAX": lambda: in_jax(jax.random.key(0)),
    }


@row("`gaussian_max`, 10⁹", 10**9, ratio=6)
def maximum(n):
    assert nm.gaussian_max(n, rng=0, device="cuda") == nm.gaussian_max(n, rng=0)
    peers = {name: lambda draw=draw: draw().max() for name, draw in generators(n).items()}
    fused = jax.jit(lambda key: jax.random.normal(key, (n,), np.float64).max())
    return lambda: nm.gaussian_max(n, rng=0, device="cuda"), peers | {"JAX": lambda: fused(jax.random.key(0))}


@row("`gaussian_max`, 10¹²", 10**12, seconds=1)
def far_maximum(n):
    assert 1e-4 < nm.max_distribution(n).cdf(nm.gaussian_max(n, rng=0, device="cuda")) < 1 - 1e-4
    return lambda: nm.gaussian_max(n, rng=0, device="cuda"), {}


@row("`normal`, 10⁹", 10**9, ratio=0.95)
def draws(n):
    last = n // 100
    assert_array_equal(nm.normal(n, rng=0, device="cuda")[-last:].get(), nm.normal(last, rng=0, start=n - last))
    return lambda: nm.normal(n, rng=0, device="cuda"), generators(n)


@row("`soft_threshold`, 10³", 10**3, seconds=100e-6)
@row("`soft_threshold`, 10⁹", 10**9, ratio=0.9)
def threshold(n):
    z = sparse(n)
    assert (nm.soft_threshold(z, 1) == z - z.clip(-1, 1)).all()
    return lambda: nm.soft_threshold(z, 1), {"a copy": z.copy}


@row("`soft_sure`, 10⁹", 10**9, ratio=0.9)
def sure(n):
    z = sparse(n)
    in_jax = jax.numpy.from_dlpack(z)
    expression = jax.jit(lambda z: z.size + (jax.numpy.minimum(z * z, 1) - 2 * (abs(z) <= 1)).sum())
    assert_allclose(nm.soft_sure(z, 1, 1), float(expression(in_jax)), rtol=1e-9)
    return lambda: nm.soft_sure(z, 1, 1), {"JAX": lambda: expression(in_jax).block_until_ready()}


@row("`sure_threshold`, 10⁵ rows of 10³", (10**5, 10**3), ratio=8)
@row("`sure_threshold`, 10⁶", (10**6,), ratio=0.7)
@row("`sure_threshold`, 10⁸", (10**8,), ratio=5)
@row("`sure_threshold`, 10⁹", (10**9,), ratio=12)
def search(shape):
    z = sparse(*shape)
    n = shape[-1]
    axis = 1 if len(shape) > 1 else None

    def by_sorting():
        squares = cp.sort(z * z)
        below = cp.arange(1, n + 1)
        best = (squares.cumsum(-1) + (n - below) * squares - 2 * below).argmin(axis)
        return np.sqrt((squares[cp.arange(len(z)), best] if axis else squares[best]).get())

    ours = nm.sure_threshold(z, 1, axis=axis)
    assert_array_equal(ours.threshold, nm.sure_threshold(z.get(), 1, axis=axis).threshold)
    theirs = by_sorting()
    assert_allclose(nm.soft_sure(z, theirs[:, None] if axis else theirs, 1, axis=axis), ours.sure, atol=3 + 1e-9 * n)
    return lambda: nm.sure_threshold(z, 1, axis=axis), {"CuPy's sort, cumsum and argmin": by_sorting}


@row("`sure_threshold`, 10⁸, a sigma each", 10**8, seconds=25e-3)
def weighted_search(n):
    sigma = sigmas(n)
    z = sparse(n) * sigma
    assert nm.sure_threshold(z, sigma).threshold == nm.sure_threshold(z.get(), sigma.get()).threshold
    return lambda: nm.sure_threshold(z, sigma), {}


@row("`estimate_sigma`, 10⁸", 10**8, ratio=3)
def median(n):
    z = sparse(n)
    assert nm.estimate_sigma(z) == nm.estimate_sigma(z.get())
    return lambda: nm.estimate_sigma(z), {"CuPy's median": lambda: float(cp.median(abs(z)))}


def simulation(estimator, mu, replicates):
    call = functools.partial(nm.simulate_risk, estimator, mu, 1, replicates=replicates, rng=0)
    assert_allclose(call(device="cuda").losses, call().losses, rtol=1e-11)
    return functools.partial(call, device="cuda")


@row("`simulate_risk` of `james_stein`, 10⁶ × 10³", 10**6, 10**3, ratio=4)
def simulated_james_stein(replicates, n):
    mu = np.linspace(-1, 1, n)
    generator = cp.random.default_rng(0)

    def vectorised():
        means = cp.asarray(mu)
        z = means + generator.standard_normal((replicates, n))
        z *= cp.maximum(1 - (n - 2) / (z * z).sum(axis=1, keepdims=True), 0)
        return float(((z - means) ** 2).sum(axis=1).mean())

    return simulation(nm.james_stein, mu, replicates), {"vectorised CuPy": vectorised}


@row("`simulate_risk` of `sure_shrink`, 10⁵ × 10³", 10**5, 10**3, seconds=10e-3)
def simulated_sure_shrink(replicates, n):
    return simulation(nm.sure_shrink, np.repeat([3.0, 0.0], [n // 10, n - n // 10]), replicates), {}


def against_the_cpu(call, *arrays, sigma=1):
    on_host = [array.get() for array in arrays]
    assert float(abs((call(*arrays) - cp.asarray(call(*on_host))) / sigma).max()) < 1e-3
    return lambda: call(*arrays), {"ours on every core": lambda: call(*on_host)}


@row("`posterior_mean`, 10⁸", 10**8, seconds=11e-3)
def posterior(n):
    return against_the_cpu(lambda z: nm.posterior_mean(z, 1), sparse(n))


@row("`posterior_mean`, 10⁸, a sigma each", 10**8, seconds=60e-3)
def weighted_posterior(n):
    sigma = sigmas(n)
    z = nm.normal(n, rng=0, device="cuda") * sigma
    z[::10] += 3
    return against_the_cpu(nm.posterior_mean, z, sigma, sigma=sigma)


NOISE = 25  # of pictures whose values reach 255


def picture(*shape):
    """Return copies of a photograph with noise, in float32."""
    scene = cp.tile(cp.asarray(pywt.data.camera(), np.float32), (8, 8))
    if shape == (64, 512, 512):
        scene = scene.reshape(8, 512, 8, 512).swapaxes(1, 2)
    elif len(shape) == 3:  # a view that drifts from one plane to the next
        scene = cp.stack([scene[plane : plane + shape[1], 100 : 100 + shape[2]] for plane in range(shape[0])])
    return scene.reshape(shape) + nm.normal(shape, sigma=NOISE, rng=0, dtype=np.float32, device="cuda")


@row("a fitted `Denoiser`, 4096²", seconds=6e-3)
def fitted_denoiser():
    x = picture(4096, 4096)
    return against_the_cpu(nm.fit_denoiser(x), x, sigma=NOISE)


@row("`denoise`, 64 images of 512²", (64, 512, 512), (1, 2), seconds=150e-3)
@row("`denoise`, 2²⁴ in one dimension", (2**24,), None, seconds=150e-3)
@row("`denoise`, 256³", (256, 256, 256), None, seconds=150e-3)
@row("`denoise`, 4096²", (4096, 4096), None, seconds=20e-3)
def denoising(shape, axes):
    return against_the_cpu(functools.partial(nm.denoise, axes=axes), picture(*shape), sigma=NOISE)


@row("`denoise`, 4096², from the host's memory", seconds=35e-3)
def streamed_denoising():
    x = picture(4096, 4096).get()
    assert_allclose(nm.denoise(x, device="cuda"), nm.denoise(x), rtol=0, atol=1e-3 * NOISE)
    return lambda: nm.denoise(x, device="cuda"), {"ours on every core": lambda: nm.denoise(x)}


def free_memory():
    cp.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def best_time(call):
    """Return the least seconds of several calls, after one that may compile."""
    times = []
    device = cp.cuda.Device()
    while len(times) < 4 or sum(times[1:]) < LEAST_SECONDS:
        started = time.perf_counter()
        result = call()
        if isinstance(result, jax.Array):
            result.block_until_ready()
        device.synchronize()
        times.append(time.perf_counter() - started)
        del result
    free_memory()
    return min(times[1:])


def measure(each):
    free_memory()
    ours, peers = each.prepare()
    return {"seconds": best_time(ours), "peers": {name: best_time(call) for name, call in peers.items()}}


def strongest_peer(figures):
    """Return its name, and its time over ours."""
    name = min(figures["peers"], key=figures["peers"].get, default=None)
    return name, figures["peers"].get(name, math.nan) / figures["seconds"]


HEADING = ["call", "time", "strongest peer", "its time over ours", "floor"]


def cells(each, figures):
    peer, ratio = strongest_peer(figures)
    floor = f"{each.ratio}×" if each.ratio else pages.duration(each.seconds)
    floor += "" if meets_floor(each, figures) else ", missed"
    return [each.name, pages.duration(figures["seconds"]), peer or "", f"{ratio:.3g}×" if peer else "", floor]


def meets_floor(each, figures):
    return strongest_peer(figures)[1] >= each.ratio if each.ratio else figures["seconds"] <= each.seconds


def measure_all(rows, saved):
    global cp, jax, torch
    cp, jax, torch = map(importlib.import_module, ["cupy", "jax", "torch"])
    machine = (
        f"{pages.machine('jax', 'torch')} The GPU is an {torch.cuda.get_device_name()}, with CuPy {cp.__version__}."
    )
    run = {"machine": machine, "rows": {}}
    print(f"{machine}\n\n{pages.markdown(HEADING, [])}", flush=True)
    for each in rows:
        try:
            run["rows"][each.name] = measure(each)
        except Exception:
            traceback.print_exc(limit=-4)
            continue
        print(pages.line(cells(each, run["rows"][each.name])), flush=True)
        if saved:
            saved.write_text(json.dumps(run, indent=1))
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phrases", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--save", type=Path, help="keep the figures in this JSON file, after each row")
    parser.add_argument("--load", type=Path, help="read the figures from a saved file, and time nothing")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the table in docs/gpu.md")
    options = parser.parse_args()
    if options.write_docs and options.phrases:
        parser.error("--write-docs needs every row")

    rows = [each for each in ROWS if any(phrase in each.name for phrase in options.phrases or [""])]
    run = json.loads(options.load.read_text()) if options.load else measure_all(rows, options.save)
    measured = [each for each in rows if each.name in run["rows"]]
    if options.write_docs:
        table = pages.markdown(HEADING, [cells(each, run["rows"][each.name]) for each in measured])
        pages.write(pages.ROOT / "docs" / "gpu.md", "speed", f"{run['machine']}\n\n{table}")

    problems = [f"{each.name}: it was not measured" for each in rows if each not in measured]
    problems += [f"{each.name}: below its floor" for each in measured if not meets_floor(each, run["rows"][each.name])]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
