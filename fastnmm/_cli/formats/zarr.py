"""Zarr arrays, which are streamed. Gaps and packing follow the CF conventions, as xarray writes them."""

import asyncio
import base64
import contextlib
import math
import shutil
import struct
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.drafts import ZARR_METADATA
from fastnmm._cli.errors import Unsupported, check_size, decoding, require
from fastnmm._cli.formats import colours
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.streaming import Execution

if TYPE_CHECKING:
    import zarr

NAME = "Zarr"
HOLDS_SEVERAL = False

NAMES_IN_VERSION_2 = "_ARRAY_DIMENSIONS"  # the attribute that xarray names axes with
PACKED_LIMITS = "valid_min", "valid_max", "valid_range"  # attributes in the units of the stored values
MOST_STREAMED = 500_000_000_000  # samples, which take hours
MOST_CHUNKS = 100_000_000  # each takes a fraction of a millisecond, even if it is absent


class _OriginalArray(NamedTuple):
    path: Path
    array: "zarr.Array"
    encoding: Encoding


def is_node(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_group(path: Path) -> bool:
    return is_node(path) and isinstance(_open(path), _library().Group)


def _library() -> ModuleType:
    return require("zarr", "scale", NAME)


def _open(path: Path) -> "zarr.Array | zarr.Group":
    with decoding(path, NAME):
        return _library().open(path, mode="r")


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    array = _open(path)
    if isinstance(array, _library().Group):
        raise Unsupported(f"{path} is a Zarr group; name one of its arrays: {', '.join(sorted(array.keys()))}")
    if "_Unsigned" in array.attrs:
        raise Unsupported(f"{path} has the attribute _Unsigned, which we do not follow; save it with its true dtype")
    with decoding(path, NAME):
        check_size(path, math.prod(array.shape), "samples", "split it", MOST_STREAMED)
        shard = math.prod(array.shards or array.chunks)
        check_size(path, shard, "samples in a chunk or shard", "save it in smaller ones")
        check_size(path, math.prod(array.cdata_shape), "chunks", "save it in larger ones", MOST_CHUNKS)
        encoding = _encoding(array)

    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(NAMES_IN_VERSION_2, ())
    try:
        yield [
            Recording(encoding.decoded(array), encoding, tuple(names), original=_OriginalArray(path, array, encoding))
        ]
    except Exception as error:  # a damaged chunk is decoded only now, deep inside other calls
        calls = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if _library().Array.__getitem__.__code__ not in calls:
            raise
        with decoding(path, NAME, part="a chunk of "):
            raise


def _fill_marks_gaps(array: "zarr.Array") -> bool:
    """Return whether xarray takes the fill value for a gap, as in version 2. Version 3 has an attribute for it."""
    return bool(array.metadata.zarr_format == 2 and NAMES_IN_VERSION_2 in array.attrs)


def _encoding(array: "zarr.Array") -> Encoding:
    plain = Encoding(array.dtype)
    if array.dtype.kind == "c" and array.attrs.keys() & {"scale_factor", "add_offset", "missing_value"}:
        raise Unsupported("complex values cannot be packed, or mark gaps with a number; save them plain, with NaN")
    if array.dtype.kind not in "iuf":
        return plain
    attributes = array.attrs
    fill = [] if array.fill_value is None else [array.fill_value.item()]
    declared = fill.copy() if _fill_marks_gaps(array) else []
    for name in "_FillValue", "missing_value":
        declared += [_number(value) for value in np.ravel(attributes.get(name, [])).tolist()]
    # Zero is what Zarr fills with when nobody chose a value.
    missing = declared or [value for value in fill if value != 0]
    if plain.is_float:
        missing = [float(array.dtype.type(value)) for value in missing]
    return Encoding(
        array.dtype,
        missing=tuple(value for value in missing if plain.holds(value)),
        missing_is_literal=not declared,
        scale=np.array(attributes.get("scale_factor", 1.0), float).item(),
        offset=np.array(attributes.get("add_offset", 0.0), float).item(),
    )


def _number(value: float | str) -> float:
    """Return an attribute's number. JSON has no NaN, so xarray writes a float in base 64, and others by name."""
    if not isinstance(value, str):
        return value
    return float(struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else value)


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    if isinstance(recording.original, _OriginalArray):
        return recording.retyped(wanted)
    return colours.standard(recording).unpacked().retyped(wanted)


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    original = recording.original
    with _finishing_writes():
        if not isinstance(original, _OriginalArray):
            shape = recording.values.shape
            names = recording.axis_names if len(set(recording.axis_names)) == len(shape) else None
            out = _library().create_array(path, shape=shape, dtype=recording.encoding.dtype, dimension_names=names)
        elif recording.encoding is original.encoding:
            out = _identical(path, original)
        else:
            out = _recoded(path, original, recording.encoding)
        streaming.store(recording.values, recording.encoding.encode, out, execution)


def staged(recording: Recording, scratch: Path, execution: Execution) -> Recording:
    """Return a recording whose values, if they have marked gaps, have been copied to a store of floats.

    A tile of the denoiser reads its halo from a store, where lazily decoded chunks would wait for it in memory.
    """
    original = recording.original
    if not isinstance(original, _OriginalArray) or recording.values is original.array:
        return recording
    values = recording.values
    with _finishing_writes():
        floats = _library().create_array(scratch, shape=values.shape, dtype=values.dtype, chunks=original.array.chunks)
        streaming.store(values, Encoding(values.dtype).encode, floats, execution)
    return recording.replace(values=floats)


@contextlib.contextmanager
def _finishing_writes() -> Iterator[None]:
    """Wait for Zarr's own thread, which goes on writing after an error, and would bring a removed draft back."""
    try:
        yield
    finally:
        _library().core.sync.sync(_other_tasks_ended())


async def _other_tasks_ended() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*others, return_exceptions=True)


def _identical(path: Path, original: _OriginalArray) -> "zarr.Array":
    """Return an empty array with a copy of the original's metadata."""
    path.mkdir()
    for name in ZARR_METADATA:
        if (original.path / name).is_file():
            shutil.copyfile(original.path / name, path / name)
    array = _library().open_array(path, mode="r+")
    # With no fill value, an absent chunk would have no defined content.
    return array.with_config({"write_empty_chunks": array.fill_value is None})


def _recoded(path: Path, original: _OriginalArray, encoding: Encoding) -> "zarr.Array":
    """Return an empty array like another, but for its dtype, the mark of its gaps, or its packing."""
    array = original.array
    fill = array.fill_value
    if original.encoding.missing and (_fill_marks_gaps(array) or fill in original.encoding.markers):
        fill = encoding.missing[0] if encoding.missing else None
    elif fill is not None and not encoding.holds(fill.item()):
        fill = None

    if array.metadata.zarr_format == 2:
        keys = {"name": "v2", "separator": array.metadata.dimension_separator}
        by_version = {"chunk_key_encoding": keys, "order": array.order}
    else:
        by_version = {
            "chunk_key_encoding": array.metadata.chunk_key_encoding,
            "dimension_names": array.metadata.dimension_names,
            "shards": array.shards,
        }
    return _library().create_array(
        path,
        shape=array.shape,
        dtype=encoding.dtype,
        chunks=array.chunks,
        filters=[step for step in array.filters if "transpose" in str(step).lower()],  # the others suit one dtype
        compressors=array.compressors,
        fill_value=fill,
        attributes=_attributes(original, encoding),
        zarr_format=array.metadata.zarr_format,
        config={"write_empty_chunks": fill is None},
        **by_version,
    )


def _attributes(original: _OriginalArray, encoding: Encoding) -> dict[str, Any]:
    """Return an array's attributes, with those of packing and gaps changed to suit another encoding."""
    attributes = dict(original.array.attrs)
    before = original.encoding
    if before.is_packed and not encoding.is_packed:
        attributes.pop("scale_factor", None)
        attributes.pop("add_offset", None)
        for name in attributes.keys() & PACKED_LIMITS:
            attributes[name] = (np.array(attributes[name]) * before.scale + before.offset).tolist()

    if encoding.markers != before.markers and attributes.pop("missing_value", None) is not None:
        attributes["_FillValue"] = None
    if "_FillValue" in attributes:
        del attributes["_FillValue"]
        if encoding.missing and not _fill_marks_gaps(original.array):
            attributes["_FillValue"] = _as_attribute(encoding, original.array.metadata.zarr_format)
    return attributes


def _as_attribute(encoding: Encoding, version: int) -> float | str:
    """Return the mark of gaps, as xarray writes it."""
    marker = encoding.missing[0]
    if not encoding.is_float:
        return int(marker)
    if version == 2:
        return "NaN" if math.isnan(marker) else marker
    return base64.b64encode(struct.pack("<d", marker)).decode()


def reconsolidate(path: Path) -> None:
    """Bring up to date any copy of an array's metadata that the groups around it keep."""
    for folder in path.resolve().parents:
        if not is_group(folder):
            return
        if _open(folder).metadata.consolidated_metadata is not None:
            _library().consolidate_metadata(folder)
