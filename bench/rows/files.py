"""The command line: on pictures against a short script, and on streamed files against itself on less data."""

import contextlib
import io
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pywt
import zarr
from numpy.testing import assert_allclose
from PIL import Image

import fastnmm as nm
from bench.table import MB, Race, row
from fastnmm._cli import main

USUAL = 4096**2  # samples
LIMIT = 1000 * MB  # for a process that streams, mapped pages aside
MISSING = -32768
STRIP = 512  # rows that are made at a time, which is the height of the photograph


def save(path, samples):
    """A noisy square picture in int16. One named "packed" has gaps, a scale and shards, as climate data does."""
    side = math.isqrt(samples)
    if path.suffix == ".npy":
        out = np.lib.format.open_memmap(path, "w+", np.int16, (side, side))
    else:
        packed = {"attributes": {"_FillValue": MISSING, "scale_factor": 0.01}, "shards": (2048, 2048)}
        options = packed if "packed" in path.name else {}
        out = zarr.create_array(path, shape=(side, side), dtype=np.int16, chunks=(512, 512), **options)

    truth = 50.0 * pywt.data.camera()[:, np.arange(side) % STRIP]
    strip = (truth + nm.normal(truth.shape, sigma=1000, rng=0)).astype(np.int16)
    if "packed" in path.name:
        strip[:40, :40] = MISSING
    for top in range(0, side, 4 * STRIP):
        out[top : top + 4 * STRIP] = np.tile(strip, (4, 1))[: side - top]


def streamed(command, source, target):
    @row(f"`fastnmm {command}`, {source} to {target}, 10 × 4096²", "itself on 4096², per sample", 10 * USUAL, 1 / 1.3)
    def prepare(n):
        folder = tempfile.TemporaryDirectory()
        save(Path(folder.name, f"large-{source}"), n)
        save(Path(folder.name, f"small-{source}"), n // 10)

        def run(size):
            paths = (str(Path(folder.name, name)) for name in (f"{size}-{source}", f"{size}-out{target}"))
            flags = ["--estimate-sigma"] if command == "shrink" else []
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert main([command, *paths, *flags, "--json"]) == 0
            return json.loads(printed.getvalue())["sigma"]

        def agree(ours, theirs):
            assert_allclose(ours, theirs, rtol=0.1)

        return Race(lambda: run("large"), lambda: run("small"), agree, LIMIT, peer_share=0.1)


streamed("denoise", "x.npy", ".zarr")
streamed("denoise", "x.zarr", ".npy")
streamed("denoise", "packed.zarr", ".zarr")
streamed("shrink", "x.npy", ".zarr")
streamed("shrink", "packed.zarr", ".npy")


@row("`fastnmm denoise`, a colour PNG of 2048²", "Pillow around `denoise`", 2048**2, 1.5)
def png(n):
    folder = tempfile.TemporaryDirectory()
    places = np.arange(math.isqrt(n)) % STRIP
    truth = np.dstack([pywt.data.camera(), pywt.data.ascent(), pywt.data.aero()])[np.ix_(places, places)]
    noisy = (truth + nm.normal(truth.shape, sigma=10, rng=0)).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(Path(folder.name, "x.png"))

    def command():
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["denoise", str(Path(folder.name, "x.png")), str(Path(folder.name, "ours.png"))]) == 0

    def script():
        estimate = nm.denoise(np.asarray(Image.open(Path(folder.name, "x.png"))), channel_axis=2)
        Image.fromarray(estimate.round().clip(0, 255).astype(np.uint8)).save(Path(folder.name, "theirs.png"))

    def agree(*_):
        ours, theirs = (np.asarray(Image.open(Path(folder.name, name)), int) for name in ("ours.png", "theirs.png"))
        assert_allclose(ours, theirs, atol=1)

    return Race(command, script, agree)
