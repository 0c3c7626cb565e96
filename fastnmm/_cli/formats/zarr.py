"""Zarr arrays, which are streamed. Gaps and packing follow the CF conventions, as xarray writes them."""

import asyncio
import base64
import contextlib
import math
import shutil
import struct
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported, decoding, one_line, require
from fastnmm._cli.formats import colours, limits
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.streaming import Effort

NAME = "Zarr"
HOLDS_SEVERAL = False

METADATA_FILES = "zarr.json", ".zarray", ".zattrs"
NAMES_IN_VERSION_2 = "_ARRAY_DIMENSIONS"  # the attribute that xarray names axes with
PACKED_LIMITS = "valid_min", "valid_max", "valid_range"  # attributes in the units of the stored values
CHUNK_SIDES = {1: 1 << 20, 2: 1024}  # of a new array, by how many of its last axes are cut; a million samples


@dataclass(frozen=True)
class _Origin:
    path: Path
    array: Any
    coding: Coding


def is_node(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_group(path: Path) -> bool:
    return is_node(path) and isinstance(_open(path), _library().Group)


def _library() -> Any:
    return require("zarr", "scale", NAME)


def _open(path: Path) -> Any:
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
        limits.check_streamed(path, array.shape, array.chunks, array.shards or array.chunks)
        coding = _coding(array)

    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(NAMES_IN_VERSION_2, ())
    with _naming_damage(path):
        yield [Recording(coding.decoded(array), coding, tuple(names), origin=_Origin(path, array, coding))]


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    """Chunks are decoded long after `read`, deep inside other calls, and each codec has errors of its own."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        was_reading = any(frame.f_code is _library().Array.__getitem__.__code__ for frame in frames)
        if not was_reading or isinstance(error, MemoryError | PermissionError):
            raise
        raise ValueError(
            f"cannot read a chunk of {path} ({one_line(error)}); if it is truncated or damaged, copy or save it again"
        ) from error


def _fill_marks_gaps(array: Any) -> bool:
    """xarray's rule in version 2. In version 3 it has an attribute for that."""
    return bool(array.metadata.zarr_format == 2 and NAMES_IN_VERSION_2 in array.attrs)


def _coding(array: Any) -> Coding:
    plain = Coding(array.dtype)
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
    return Coding(
        array.dtype,
        missing=tuple(value for value in missing if plain.holds(value)),
        missing_is_literal=not declared,
        scale=np.array(attributes.get("scale_factor", 1.0), float).item(),
        offset=np.array(attributes.get("add_offset", 0.0), float).item(),
    )


def _number(value: float | str) -> float:
    """JSON has no NaN, so xarray writes a float's bytes in base 64, and others write its name."""
    if not isinstance(value, str):
        return value
    return float(struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else value)


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    if isinstance(recording.origin, _Origin):
        return recording.retyped(wanted)
    return colours.standard(recording).unpacked().retyped(wanted)


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    origin = recording.origin
    with _finishing_writes():
        if not isinstance(origin, _Origin):
            out = _new(path, recording)
        elif recording.coding is origin.coding:
            out = _twin(path, origin)
        else:
            out = _recoded(path, origin, recording.coding)
        streaming.store(recording.values, recording.coding.encode, out, effort)


def staged(recording: Recording, scratch: Path, effort: Effort) -> Recording:
    """Copy values with marked gaps to a store of floats.

    A tile of the denoiser reads its halo from a store, where lazily decoded chunks would wait for it in memory.
    """
    origin = recording.origin
    if not isinstance(origin, _Origin) or recording.values is origin.array:
        return recording
    values = recording.values
    with _finishing_writes():
        floats = _library().create_array(scratch, shape=values.shape, dtype=values.dtype, chunks=origin.array.chunks)
        streaming.store(values, Coding(values.dtype).encode, floats, effort)
    return recording.but(values=floats)


@contextlib.contextmanager
def _finishing_writes() -> Iterator[None]:
    """After an error or a stop, Zarr's own thread goes on writing, and would bring a removed draft back."""
    try:
        yield
    finally:
        _library().core.sync.sync(_other_tasks_ended())


async def _other_tasks_ended() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*others, return_exceptions=True)


def _new(path: Path, recording: Recording) -> Any:
    shape = recording.values.shape
    long_axes = [axis for axis, length in enumerate(shape) if length > 1 and axis != recording.channel_axis][-2:]
    unit = [1] * len(shape)
    for axis in long_axes:
        unit[axis] = min(shape[axis], CHUNK_SIDES[len(long_axes)])
    names = recording.axis_names
    return _library().create_array(
        path,
        shape=shape,
        dtype=recording.coding.dtype,
        chunks=streaming.block_shape(shape, tuple(unit), CHUNK_SIDES[1]),
        dimension_names=names if len(set(names)) == len(shape) else None,
    )


def _twin(path: Path, origin: _Origin) -> Any:
    """An empty array with the very metadata of another."""
    path.mkdir()
    for name in METADATA_FILES:
        if (origin.path / name).is_file():
            shutil.copyfile(origin.path / name, path / name)
    array = _library().open_array(path, mode="r+")
    # With no fill value, an absent chunk would have no defined content.
    return array.with_config({"write_empty_chunks": array.fill_value is None})


def _recoded(path: Path, origin: _Origin, coding: Coding) -> Any:
    """An empty array like another, but for its dtype, the mark of its gaps, or its packing."""
    array = origin.array
    fill = array.fill_value
    if origin.coding.missing and (_fill_marks_gaps(array) or fill in origin.coding.markers):
        fill = coding.missing[0] if coding.missing else None
    elif fill is not None and not coding.holds(fill.item()):
        fill = None

    if array.metadata.zarr_format == 2:
        encoding = {"name": "v2", "separator": array.metadata.dimension_separator}
        layout = {"chunk_key_encoding": encoding, "order": array.order}
    else:
        layout = {
            "chunk_key_encoding": array.metadata.chunk_key_encoding,
            "dimension_names": array.metadata.dimension_names,
            "shards": array.shards,
        }
    return _library().create_array(
        path,
        shape=array.shape,
        dtype=coding.dtype,
        chunks=array.chunks,
        filters=[step for step in array.filters if "transpose" in str(step).lower()],  # the others suit one dtype
        compressors=array.compressors,
        fill_value=fill,
        attributes=_attributes(origin, coding),
        zarr_format=array.metadata.zarr_format,
        config={"write_empty_chunks": fill is None},
        **layout,
    )


def _attributes(origin: _Origin, coding: Coding) -> dict[str, Any]:
    attributes = dict(origin.array.attrs)
    before = origin.coding
    if before.is_packed and not coding.is_packed:
        attributes.pop("scale_factor", None)
        attributes.pop("add_offset", None)
        for name in attributes.keys() & PACKED_LIMITS:
            attributes[name] = (np.array(attributes[name]) * before.scale + before.offset).tolist()

    if coding.markers != before.markers and attributes.pop("missing_value", None) is not None:
        attributes["_FillValue"] = None
    if "_FillValue" in attributes:
        del attributes["_FillValue"]
        if coding.missing and not _fill_marks_gaps(origin.array):
            attributes["_FillValue"] = _as_attribute(coding.missing[0], coding, origin.array.metadata.zarr_format)
    return attributes


def _as_attribute(marker: float, coding: Coding, version: int) -> float | str:
    if not coding.is_float:
        return int(marker)
    if version == 2:
        return "NaN" if math.isnan(marker) else marker
    return base64.b64encode(struct.pack("<d", marker)).decode()


def announce(path: Path) -> None:
    """Bring up to date any copy of an array's metadata that the groups around it keep."""
    for folder in path.resolve().parents:
        if not is_group(folder):
            return
        if _open(folder).metadata.consolidated_metadata is not None:
            _library().consolidate_metadata(folder)
