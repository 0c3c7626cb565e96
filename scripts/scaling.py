"""The large runs in docs/scaling.md: `threshold`, `denoise FOLDER`, `memmap FOLDER` or `maximum`. Linux only."""

import re
import sys
import threading
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pywt
import zarr
from dask.callbacks import Callback
from dask.sizeof import sizeof
from distributed import Client, LocalCluster

import fastnmm as nm
from fastnmm import _cli as cli


class Meter(Callback):
    """Prints the time, the peak memory apart from mapped files, and what each round of Dask tasks passed on."""

    def __enter__(self):
        self.started, self.peak, self.done = time.perf_counter(), 0, threading.Event()
        threading.Thread(target=self.watch, daemon=True).start()
        return super().__enter__()

    def watch(self):
        while not self.done.wait(0.005):
            self.peak = max(self.peak, int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))

    def _start(self, graph):
        self.tasks, self.summaries = 0, []

    def _posttask(self, key, result, *_):
        self.tasks += 1
        if "summarise" in str(key):
            self.summaries.append(sizeof(result))

    def _finish(self, *_):
        sent = f", {len(self.summaries)} summaries of {np.mean(self.summaries) / 1e3:,.0f} kB" if self.summaries else ""
        print(f"  a round of {self.tasks:,} tasks{sent}")

    def __exit__(self, *error):
        self.done.set()
        print(f"  {time.perf_counter() - self.started:.1f} s, peak memory {self.peak * 1024 / 1e6:.0f} MB")
        super().__exit__(*error)


def with_signal(noise):
    z = noise.copy()
    z[::10] += 3
    return z


def threshold():
    z = nm.normal(1e10, rng=0, chunks=10**7).map_blocks(with_signal)
    nm.sure_threshold(z[: 10**7], 1)
    with Meter():
        print(nm.sure_threshold(z, 1))


def denoise(folder):
    tile = np.tile(100.0 * pywt.data.camera() + 12_000, (2, 2))
    noise = nm.normal((32768, 32768), sigma=2500, rng=0, chunks=1024)
    image = noise.map_blocks(lambda block: np.uint16((block + tile).clip(0, 65535)), dtype=np.uint16)
    if not Path(folder, "noisy.zarr").exists():
        da.to_zarr(image, f"{folder}/noisy.zarr")
    nm.denoise(np.float32(image.blocks[0, 0]))
    with Meter():
        cli.main(["denoise", f"{folder}/noisy.zarr", f"{folder}/denoised.zarr"])
    for name in "noisy", "denoised":
        print(f"  {name}: error {np.std(zarr.open(f'{folder}/{name}.zarr')[-1024:, -1024:] - tile):.0f}")


def memmap(folder):
    z = nm.normal(out=np.lib.format.open_memmap(f"{folder}/z.npy", "w+", float, (10**9,)), rng=0)
    z[::10] += 3
    with Meter():
        cli.main(["shrink", f"{folder}/z.npy", f"{folder}/shrunk.npy", "--sigma", "1"])


def maximum():
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        nm.gaussian_max(1e9, client=client)
        before = cluster.scheduler.n_tasks
        with Meter():
            print(nm.gaussian_max(1e12, rng=0, client=client), "against a mean of", nm.max_distribution(1e12).mean())
        peaks = client.run(lambda: re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        print(f"  {cluster.scheduler.n_tasks - before} tasks; each worker's peak, kB:", *peaks.values())


if __name__ == "__main__":
    {job.__name__: job for job in (threshold, denoise, memmap, maximum)}[sys.argv[1]](*sys.argv[2:])
