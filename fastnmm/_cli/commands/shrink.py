"""Soft-threshold an array at the threshold that minimises SURE."""

import argparse
import dataclasses
import functools
import math
from pathlib import Path

import numpy as np

from fastnmm import estimate_sigma, soft_threshold, sure_threshold
from fastnmm._cli import formats, streaming
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.report import Report
from fastnmm._cli.streaming import DaskArray
from fastnmm._inputs import checks
from fastnmm._types import Array, PerVector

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
    return formats.transform(options.input, options.output, functools.partial(_shrink, options), SUFFIXES)


def _shrink(options: argparse.Namespace, recordings: list[Recording], target: Format, draft: Path) -> Report:
    (stored,) = recordings
    checks.numeric_dtype(stored.encoding.dtype, str(options.input))
    source = _in_floats(stored)
    unit = np.abs(stored.encoding.scale).item()
    axis = checks.axis(options.axis, source.values.ndim)
    z = source.values
    if axis is not None and not isinstance(z, np.ndarray) and z.shape[axis] <= LONGEST_WHOLE_VECTOR:
        z = streaming.in_whole_vectors(z, axis, draft.with_name(f"{draft.name}.vectors"))
    gaps = np.zeros((), int)  # in each vector
    if source.encoding.missing:  # otherwise NaN is an error
        gaps = streaming.computed(np.isnan(streaming.computable(z)).sum(axis, keepdims=True))

    if not options.estimate_sigma:
        sigma = options.sigma * unit
    elif gaps.any():
        sigma = _sigma_between_gaps(streaming.computable(z), axis, options.workers)
    else:
        sigma = estimate_sigma(z, axis=axis, keepdims=True, workers=options.workers)
    # A zero adds −σ² to SURE at every threshold. So zeros in the gaps do not move the minimum.
    if gaps.any():
        z = streaming.each_block(lambda block: np.where(np.isnan(block), 0, block), z, z.dtype)
    threshold, sure = sure_threshold(z, sigma, axis=axis, keepdims=True, workers=options.workers)
    sure = sure + gaps * np.square(sigma)

    out = formats.mapped_output(source, source.encoding, draft)
    shrunk = soft_threshold(source.values, threshold, out=out, workers=options.workers)
    target.write(draft, target.convert(source._replace(values=shrunk), None))
    values = streaming.computable(target.read(draft)[0].values)
    nonzero = int(streaming.computed(np.count_nonzero(values)))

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
    return recording._replace(encoding=encoding)


def _sigma_between_gaps(z: DaskArray, axis: int | None, workers: int | None) -> PerVector:
    """Return the sigma of each vector of a Dask array, from its entries that are not NaN."""
    if axis is None:
        return _sigma_of_long_vector(z, workers)
    if z.numblocks[axis] == 1:
        along_axis = streaming.dask_array().apply_along_axis
        return streaming.computed(along_axis(_sigma_of_known, axis, z, dtype=float, shape=(1,)))
    vectors = np.moveaxis(z, axis, -1)
    sigmas = [_sigma_of_long_vector(vectors[index], workers) for index in np.ndindex(vectors.shape[:-1])]
    return np.expand_dims(np.reshape(sigmas, vectors.shape[:-1]), axis)


def _sigma_of_long_vector(z: DaskArray, workers: int | None) -> PerVector:
    # Chunk by chunk, since flattening the whole array would gather whole rows of chunks.
    flat: DaskArray = np.concatenate([chunk.ravel() for chunk in z.blocks.ravel()])
    lengths = streaming.computed(flat.map_blocks(lambda chunk: np.sum(~np.isnan(chunk), keepdims=True)))
    known = flat.map_blocks(lambda chunk: chunk[~np.isnan(chunk)], chunks=(tuple(lengths.tolist()),))
    return estimate_sigma(known, workers=workers) if known.size else np.float64(0)


def _sigma_of_known(vector: Array) -> Array:
    known = vector[~np.isnan(vector)]
    return np.array([estimate_sigma(known, workers=1) if known.size else 0.0])
