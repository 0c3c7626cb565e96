"""Soft-threshold an array at the threshold that minimises SURE."""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastnmm import estimate_sigma, soft_threshold, sure_threshold
from fastnmm._cli import formats, streaming
from fastnmm._cli.errors import require
from fastnmm._cli.formats import Format, npy
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.report import Report
from fastnmm._cli.streaming import AnyArray, Execution
from fastnmm._inputs import checks
from fastnmm._types import Array, PerVector

if TYPE_CHECKING:
    import dask.array

SUFFIXES = ".npy", ".zarr"
LONGEST_WHOLE_VECTOR = 1 << 24  # samples; the library searches a longer one where it lies, in several passes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help="a .npy file or a Zarr array")
    parser.add_argument("output", type=Path, metavar="OUT", help="a name that ends in .npy or .zarr")
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--sigma", type=float, metavar="S", help="the standard deviation of the noise, in stored units")
    noise.add_argument("--estimate-sigma", action="store_true", help="estimate it; sound only if most means are near 0")
    parser.add_argument("--axis", type=int, metavar="A", help="treat each slice along this axis as its own vector")


def run(options: argparse.Namespace) -> Report:
    target = formats.format_of(options.output, SUFFIXES)
    with formats.drafting(options.output) as draft:
        return _shrink_into(draft, target, options)


def _shrink_into(draft: Path, target: Format, options: argparse.Namespace) -> Report:
    execution = Execution(options.workers, options.progress)
    with formats.format_of(options.input, SUFFIXES).read(options.input) as (stored,):
        checks.numeric_dtype(stored.encoding.dtype, str(options.input))
        source = _in_floats(stored)
        unit = abs(float(stored.encoding.scale))
        sigma = None if options.estimate_sigma else options.sigma * unit
        axis = checks.axis(options.axis, source.values.ndim)
        z = source.values
        if axis is not None and not isinstance(z, np.ndarray) and z.shape[axis] <= LONGEST_WHOLE_VECTOR:
            z = streaming.in_whole_vectors(z, axis, draft.with_name(f"{draft.name}.vectors"), execution)
        gaps = np.zeros((), int)  # in each vector
        if source.encoding.missing:  # otherwise NaN is an error
            gaps = streaming.computed(np.isnan(streaming.computable(z)).sum(axis, keepdims=True), execution)
        sigma, threshold, sure = _choose_threshold(z, sigma, gaps, axis, execution)

        out = npy.mapped_output(source, source.encoding, draft)
        shrunk = soft_threshold(source.values, threshold, out=out, workers=execution.workers)
        target.write(draft, [target.convert(source.replace(values=shrunk), None)], execution)

    with target.read(draft) as (written,):
        values = streaming.computable(written.values)
        nonzero = int(streaming.computed(np.count_nonzero(values), execution))

    in_stored_units = {"sigma": sigma / unit, "threshold": threshold / unit, "sure": sure / unit**2}
    figures: Report = {
        name: np.squeeze(figure, axis) if np.ndim(figure) else figure for name, figure in in_stored_units.items()
    }
    figures |= {"kept": nonzero - int(gaps.sum()), "size": int(values.size - gaps.sum())}
    return figures | ({"scale": stored.encoding.scale} if stored.encoding.is_packed else {})


def _in_floats(stored: Recording) -> Recording:
    """Return a recording as floats, and unpacked, since we shrink towards the zero of what the values mean."""
    recording = stored.unpacked() if stored.encoding.is_packed else stored
    encoding = recording.encoding
    encoding = encoding.retyped(Encoding(encoding.float_dtype))
    if 0 in encoding.missing:  # most of the result is zeros, and they are data
        encoding = dataclasses.replace(encoding, missing=(math.nan,))
    return recording.replace(encoding=encoding)


def _choose_threshold(
    z: AnyArray, sigma: PerVector | None, gaps: Array, axis: int | None, execution: Execution
) -> tuple[PerVector, PerVector, PerVector]:
    """Return sigma, the threshold and its SURE, from the entries that are not gaps."""
    if sigma is None and gaps.any():
        sigma = _sigma_between_gaps(streaming.as_dask(z), axis, execution)
    elif sigma is None:
        sigma = estimate_sigma(z, axis=axis, keepdims=True, workers=execution.workers)

    # A zero adds −σ² to SURE at every threshold. So zeros in the gaps do not move the minimum.
    if gaps.any():
        z = streaming.each_block(lambda block: np.where(np.isnan(block), 0, block), z, z.dtype)
    threshold, sure = sure_threshold(z, sigma, axis=axis, keepdims=True, workers=execution.workers)
    return sigma, threshold, sure + gaps * np.square(sigma)


def _sigma_between_gaps(z: "dask.array.Array", axis: int | None, execution: Execution) -> PerVector:
    """Return the sigma of each vector of a Dask array, from its entries that are not NaN."""
    if axis is None:
        return _sigma_of_long_vector(z, execution)
    if z.numblocks[axis] == 1:
        along_axis = require("dask.array", "scale", "Zarr").apply_along_axis
        return streaming.computed(along_axis(_sigma_of_known, axis, z, dtype=float, shape=(1,)), execution)
    vectors = np.moveaxis(z, axis, -1)
    sigmas = [_sigma_of_long_vector(vectors[index], execution) for index in np.ndindex(vectors.shape[:-1])]
    return np.expand_dims(np.reshape(sigmas, vectors.shape[:-1]), axis)


def _sigma_of_long_vector(z: "dask.array.Array", execution: Execution) -> PerVector:
    # Chunk by chunk, since flattening the whole array would gather whole rows of chunks.
    flat: dask.array.Array = np.concatenate([chunk.ravel() for chunk in z.blocks.ravel()])
    lengths = streaming.computed(flat.map_blocks(lambda chunk: np.sum(~np.isnan(chunk), keepdims=True)), execution)
    known = flat.map_blocks(lambda chunk: chunk[~np.isnan(chunk)], chunks=(tuple(lengths.tolist()),))
    return estimate_sigma(known, workers=execution.workers) if known.size else np.float64(0)


def _sigma_of_known(vector: Array) -> Array:
    known = vector[~np.isnan(vector)]
    return np.array([estimate_sigma(known, workers=1) if known.size else 0.0])
