"""`.npy` files and Zarr arrays, which are streamed, and so may be larger than memory."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import decoding, require
from fastnmm._engine import pool
from fastnmm._engine.blocks import CONVERTED, Array, Rows, cut
from fastnmm._inputs import checks

SUFFIXES = ".npy", ".zarr"


def kind_of(path: Path, known: Collection[str] = SUFFIXES, *, written: bool = False) -> str:
    """The suffix of a file's format. An array inside a Zarr group has no suffix of its own."""
    if not written and path.is_dir() and any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
        return ".zarr"
    if path.suffix.lower() not in known:
        raise ValueError(f"{path} is not in a format that this command knows; use one of {', '.join(known)}")
    return path.suffix.lower()


def read(path: Path) -> Any:
    """A memory map or a Zarr array."""
    if kind_of(path) == ".npy":
        with decoding(path, "a .npy array"):
            return np.lib.format.open_memmap(path, "r")
    zarr = require("zarr", "scale", "Zarr")
    with decoding(path, "Zarr"):
        node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        raise ValueError(f"{path} is a Zarr group; name one of its arrays: {', '.join(sorted(node.keys()))}")
    return node


def new_npy(path: Path, shape: tuple[int, ...], dtype: Any) -> Array:
    array: Array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and not a crash on writing to the map
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


def rounded(values: Array, dtype: Any) -> Array:
    """Values in another dtype, rounded and clipped to its range."""
    if values.dtype == dtype or np.dtype(dtype).kind == "f":
        return values.astype(dtype, copy=False)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError(f"the result has gaps (NaN), which {np.dtype(dtype)} cannot hold; keep a float dtype")
    limits = np.iinfo(dtype)
    top = float(limits.max) if limits.bits < 64 else np.nextafter(float(limits.max), 0)
    return np.clip(np.rint(values, dtype=np.float64), limits.min, top).astype(dtype)


def copy_rounded(values: Array, out: Array) -> Array:
    source, sink = Rows(values, values.size, values.dtype), Rows(out, out.size, out.dtype)
    for span in cut((0, out.size), out.size, CONVERTED, CONVERTED) if out.size else ():
        room = sink.room(span)
        room[...] = rounded(source.read(span), out.dtype)
        sink.write(span, room)
    return out


def as_lazy(values: Any) -> Any:
    if checks.is_chunked(values):
        return checks.data(values)
    da = require("dask.array", "scale", "Zarr")
    # Through a function, since Dask would copy an array that it is handed.
    chunks = da.core.normalize_chunks("auto", values.shape, "32 MiB", np.float64)
    return da.map_blocks(
        lambda block_info: np.asarray(values[tuple(slice(*ends) for ends in block_info[None]["array-location"])]),
        chunks=chunks,
        meta=np.empty((0,) * values.ndim, values.dtype),
    )


def write(path: Path, as_zarr: bool, values: Any, dtype: Any, source: Any, workers: int | None, progress: bool) -> Any:
    """Store a NumPy or Dask array, and return what was stored. A Zarr array takes after a Zarr `source`."""
    if not as_zarr and not checks.is_chunked(values):
        return copy_rounded(values, new_npy(path, values.shape, dtype))
    values = as_lazy(values).map_blocks(rounded, dtype, meta=np.empty((0,) * values.ndim, dtype))
    if not as_zarr:
        stored = new_npy(path, values.shape, dtype)
    else:
        options: dict[str, Any] = {"chunks": tuple(max(length, 1) for length in values.chunksize)}
        if checks.is_chunked(source):
            options = {
                "chunks": source.chunks,
                "attributes": dict(source.attrs),
                "zarr_format": source.metadata.zarr_format,
            }
            options["dimension_names"] = getattr(source.metadata, "dimension_names", None)
        stored = require("zarr", "scale", "Zarr").create_array(path, shape=values.shape, dtype=dtype, **options)
        # Two tasks must never write to one stored chunk.
        values = values.rechunk(
            tuple(max(mine // theirs, 1) * theirs for mine, theirs in zip(values.chunksize, stored.chunks, strict=True))
        )
    from tqdm.dask import TqdmCallback

    with TqdmCallback(desc="writing", leave=False, disable=not progress):
        values.store(stored, lock=False, scheduler="threads", num_workers=pool.thread_count(workers))
    return stored
