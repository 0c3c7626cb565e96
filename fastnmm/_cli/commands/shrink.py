"""Soft-threshold an array at the threshold that minimises SURE."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli import arrays
from fastnmm._cli.drafts import replacing
from fastnmm._engine import pool
from fastnmm._engine.blocks import working_dtype
from fastnmm._inputs import checks
from fastnmm._means.threshold import estimate_sigma, soft_threshold, sure_threshold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help="a .npy file or a Zarr array")
    parser.add_argument("output", type=Path, metavar="OUT", help="a name that ends in .npy or .zarr")
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--sigma", type=float, metavar="S", help="the standard deviation of the noise")
    noise.add_argument("--estimate-sigma", action="store_true", help="estimate it; sound only if most means are near 0")
    parser.add_argument("--axis", type=int, metavar="A", help="treat each slice along this axis as its own vector")


def run(options: argparse.Namespace) -> dict[str, Any]:
    as_zarr = arrays.kind_of(options.output, written=True) == ".zarr"
    source = arrays.read(options.input)
    z = checks.data(source, str(options.input))
    along = {"axis": options.axis, "keepdims": True, "workers": options.workers}
    dtype = working_dtype(z.dtype)
    with replacing(options.output) as draft, pool.progress_bar(3, "steps", options.progress) as advance:
        sigma = estimate_sigma(z, **along) if options.estimate_sigma else options.sigma
        advance(1)
        threshold, sure = sure_threshold(z, sigma, **along)
        advance(1)
        if as_zarr or checks.is_chunked(z):
            shrunk = soft_threshold(arrays.as_lazy(z), threshold)
            stored = arrays.write(draft, as_zarr, shrunk, dtype, source, options.workers, options.progress)
        else:
            stored = soft_threshold(z, threshold, out=arrays.new_npy(draft, z.shape, dtype), workers=options.workers)
        kept = int(np.count_nonzero(checks.data(stored)))
        del stored  # Windows cannot rename a mapped file
    figures = {"sigma": sigma, "threshold": threshold, "sure": sure}
    per_vector = {
        name: np.squeeze(figure, options.axis) if np.ndim(figure) else figure for name, figure in figures.items()
    }
    return per_vector | {"kept": kept, "size": int(z.size)}
