"""Zarr arrays, which are streamed. Gaps and packing follow the CF conventions, as xarray writes them."""

import asyncio
import base64
import math
import os
import shutil
import struct
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fastnmm._cli import streaming
from fastnmm._cli.drafts import ZARR_METADATA, is_zarr_group
from fastnmm._cli.errors import Unsupported, check_size, decoding
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Encoding, Recording

NAMES_IN_VERSION_2 = "_ARRAY_DIMENSIONS"  # the attribute that xarray names axes with
PACKED_LIMITS = "valid_min", "valid_max", "valid_range"  # attributes in the units of the stored values
MOST_STREAMED = 500_000_000_000  # samples, which take hours
MOST_CHUNKS = 100_000_000  # each takes a fraction of a millisecond, even if it is absent


class _Decoded(zarr.Array):  # type: ignore[misc]
    """An array that is read with NaN in its gaps. Unlike a Dask array, it lets each tile fetch its own halo."""

    def __init__(self, folder: Path, stored: zarr.Array) -> None:
        super().__init__(stored.async_array)
        self.folder = folder
        # xarray takes the fill value for a gap in version 2. Version 3 has an attribute for it.
        self.fill_marks_gaps = self.metadata.zarr_format == 2 and NAMES_IN_VERSION_2 in self.attrs
        self.encoding = self._stored_encoding(stored.dtype)

    @property
    def dtype(self) -> np.dtype:
        return self.encoding.float_dtype if self.encoding.markers else self.encoding.dtype

    def __getitem__(self, box: Any) -> Any:
        with decoding(self.folder, "Zarr", part="a chunk of "):
            return self.encoding.decoded(super().__getitem__(box))

    def _stored_encoding(self, dtype: np.dtype) -> Encoding:
        plain = Encoding(dtype)
        if dtype.kind == "c" and self.attrs.keys() & {"scale_factor", "add_offset", "missing_value"}:
            raise Unsupported("complex values cannot be packed, or mark gaps with a number; save them plain, with NaN")
        if dtype.kind not in "iuf":
            return plain
        fill = [] if self.fill_value is None else [self.fill_value.item()]
        declared = fill.copy() if self.fill_marks_gaps else []
        for name in "_FillValue", "missing_value":
            declared += [_number(value) for value in np.ravel(self.attrs.get(name, [])).tolist()]
        return Encoding(
            dtype,
            # Zero is what Zarr fills with when nobody chose a value.
            missing=plain.as_marks(declared or [value for value in fill if value != 0]),
            missing_is_literal=not declared,
            scale=np.array(self.attrs.get("scale_factor", 1.0), float).item(),
            offset=np.array(self.attrs.get("add_offset", 0.0), float).item(),
        )

    def empty_like(self, path: Path, encoding: Encoding) -> zarr.Array:
        """Return an empty array like this one, but for its dtype, the mark of its gaps, or its packing."""
        if encoding is self.encoding:
            path.mkdir()
            for name in ZARR_METADATA.intersection(os.listdir(self.folder)):
                shutil.copyfile(self.folder / name, path / name)
            return zarr.open_array(path, mode="r+")

        fill = self.fill_value
        if self.encoding.missing and (self.fill_marks_gaps or fill in self.encoding.markers):
            fill = encoding.missing[0] if encoding.missing else None
        elif fill is not None and not encoding.holds(fill.item()):
            fill = None

        metadata = self.metadata
        is_old = metadata.zarr_format == 2
        keys = {"name": "v2", "separator": metadata.dimension_separator} if is_old else metadata.chunk_key_encoding
        return zarr.create_array(
            path,
            shape=self.shape,
            dtype=encoding.dtype,
            chunks=self.chunks,
            shards=self.shards,
            filters=[step for step in self.filters if "transpose" in str(step).lower()],  # the others suit one dtype
            compressors=self.compressors,
            fill_value=fill,
            attributes=self._attributes(encoding),
            zarr_format=metadata.zarr_format,
            chunk_key_encoding=keys,
            order=self.order if is_old else None,
            dimension_names=None if is_old else metadata.dimension_names,
        )

    def _attributes(self, encoding: Encoding) -> dict[str, Any]:
        """Return the attributes, with those of packing and gaps changed to suit another encoding."""
        attributes = dict(self.attrs)
        before = self.encoding
        if before.is_packed and not encoding.is_packed:
            attributes.pop("scale_factor", None)
            attributes.pop("add_offset", None)
            for name in attributes.keys() & PACKED_LIMITS:
                attributes[name] = (np.array(attributes[name]) * before.scale + before.offset).tolist()

        mark_has_changed = encoding.markers != before.markers and attributes.pop("missing_value", None) is not None
        if "_FillValue" in attributes or mark_has_changed:
            attributes.pop("_FillValue", None)
            if encoding.missing and not self.fill_marks_gaps:
                attributes["_FillValue"] = self._as_attribute(encoding)
        return attributes

    def _as_attribute(self, encoding: Encoding) -> float | str:
        """Return the mark of gaps, as xarray writes it."""
        marker = encoding.missing[0]
        if not encoding.is_float:
            return int(marker)
        if self.metadata.zarr_format == 2:
            return "NaN" if math.isnan(marker) else marker
        return base64.b64encode(struct.pack("<d", marker)).decode()


def _number(value: float | str) -> float:
    """Return an attribute's number. JSON has no NaN, so xarray writes a float in base 64, and others by name."""
    if not isinstance(value, str):
        return value
    return float(struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else value)


class Zarr(Format):
    name = "Zarr"
    array: _Decoded | None = None

    def read(self, path: Path) -> list[Recording]:
        stored = zarr.open(path, mode="r")
        if isinstance(stored, zarr.Group):
            raise Unsupported(f"{path} is a Zarr group; name one of its arrays: {', '.join(sorted(stored.keys()))}")
        if "_Unsigned" in stored.attrs:
            raise Unsupported(f"{path} has the attribute _Unsigned, which we do not follow; save it in its true dtype")
        check_size(path, math.prod(stored.shape), "samples", "split it", MOST_STREAMED)
        shard = math.prod(stored.shards or stored.chunks)
        check_size(path, shard, "samples in a chunk or shard", "save it in smaller ones")
        check_size(path, math.prod(stored.cdata_shape), "chunks", "save it in larger ones", MOST_CHUNKS)

        names = getattr(stored.metadata, "dimension_names", None) or stored.attrs.get(NAMES_IN_VERSION_2, ())
        self.array = _Decoded(path, stored)
        return [Recording(self.array, self.array.encoding, tuple(names))]

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        return super().convert(recording, wanted) if self.array is None else recording.retyped(wanted)

    def write(self, path: Path, recording: Recording) -> None:
        try:
            if self.array is None:
                shape = recording.values.shape
                names = recording.axis_names if len(set(recording.axis_names)) == len(shape) else None
                out = zarr.create_array(path, shape=shape, dtype=recording.encoding.dtype, dimension_names=names)
            else:
                out = self.array.empty_like(path, recording.encoding)
            # With no fill value, an absent chunk would have no defined content.
            out = out.with_config({"write_empty_chunks": out.fill_value is None})
            streaming.store(recording.values, recording.encoding.encode, out)
        finally:
            zarr.core.sync.sync(_other_tasks_ended())

    def finish(self, path: Path) -> None:
        """Bring up to date any copy of an array's metadata that the groups around it keep."""
        for folder in path.resolve().parents:
            if not is_zarr_group(folder):
                return
            if zarr.open_group(folder, mode="r").metadata.consolidated_metadata is not None:
                zarr.consolidate_metadata(folder)


async def _other_tasks_ended() -> None:
    """Wait for Zarr's own thread, which goes on writing after an error, and would bring a removed draft back."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*others, return_exceptions=True)
