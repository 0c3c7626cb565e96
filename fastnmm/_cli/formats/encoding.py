"""How numbers are stored: their type, the values that mark gaps, and any scale and offset."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.streaming import AnyArray
from fastnmm._types import Array


@dataclass(frozen=True)
class Encoding:
    dtype: np.dtype[Any]
    bits: int | None = None  # of an integer that does not fill its dtype
    step: int = 1  # between the integers that may be stored, if their low bits are padding
    missing: tuple[float, ...] = ()  # the stored values that mark a gap; the first is the one that we write
    # Zarr's own fill value marks gaps too, but other programs read it as a number. So it stays one in any format.
    missing_is_literal: bool = False
    # A stored value means value * scale + offset. Each is a number, or an array with one for each channel.
    scale: float | Array = 1.0
    offset: float | Array = 0.0

    def __post_init__(self) -> None:
        if not (np.all(self.scale) and np.isfinite(self.scale + self.offset).all()):
            raise ValueError("its scale must be finite and not 0, and its offset finite")

    @classmethod
    def named(cls, name: str) -> "Encoding":
        return cls(np.dtype(np.int32), bits=24) if name == "int24" else cls(np.dtype(name))

    @property
    def name(self) -> str:
        return f"{self.dtype.name.rstrip('0123456789')}{self.bits}" if self.bits else self.dtype.name

    @property
    def is_float(self) -> bool:
        return self.dtype.kind in "fc"

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def is_packed(self) -> bool:
        return bool(np.any(self.scale != 1) or np.any(self.offset != 0))

    @property
    def depth(self) -> int:
        return self.bits or (1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize)

    @property
    def lowest(self) -> int:
        return -(1 << (self.depth - 1)) if self.dtype.kind == "i" else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.depth) - 1

    @property
    def full_scale(self) -> float:
        """The amplitude of the loudest sound."""
        return 1.0 if self.is_float else -self.lowest

    @property
    def float_dtype(self) -> np.dtype[Any]:
        """The dtype that estimates of these values are computed in."""
        return np.result_type(self.dtype, np.float32)

    @property
    def markers(self) -> list[float]:
        """The marks of gaps that could be mistaken for data."""
        return [value for value in self.missing if not math.isnan(value)]

    def holds(self, value: float) -> bool:
        """Return whether a value can be stored exactly."""
        if not self.is_float:
            return self.lowest <= value <= self.highest and value == round(value)
        with np.errstate(over="ignore"):
            return math.isnan(value) or self.dtype.type(value).item() == value

    def retyped(self, wanted: "Encoding | None") -> "Encoding":
        """Return this encoding with another's dtype. Gaps keep their mark, and values their units."""
        if wanted is None or wanted.name == self.name:
            return self
        if self.is_complex != wanted.is_complex:
            raise Unsupported(f"{self.name} cannot become {wanted.name}, since only one is complex; leave out --dtype")
        for marker in self.markers:
            if not wanted.holds(marker):
                raise Unsupported(f"{wanted.name} cannot hold {marker}, which marks gaps here; choose another --dtype")
        missing = self.missing if wanted.is_float else tuple(self.markers)
        return dataclasses.replace(self, dtype=wanted.dtype, bits=wanted.bits, step=1, missing=missing)

    def decoded(self, stored: AnyArray) -> Any:
        """Return stored values with NaN in their gaps."""
        return streaming.each_block(self._with_nan, stored, self.float_dtype) if self.markers else stored

    def _with_nan(self, stored: Array) -> Array:
        values = stored.astype(self.float_dtype)
        for marker in self.markers:
            values[stored == marker] = np.nan
        return values

    def meaning(self, values: Array) -> Array:
        """Return the numbers that packed values stand for."""
        meant: Array = np.multiply(values, self.scale, dtype=np.result_type(values, np.float64))
        meant += self.offset
        return meant

    def encode(self, values: Array) -> Array:
        """Return values as they are stored: rounded, clipped, and with their gaps marked."""
        if not self.markers:
            return self._rounded(values)
        is_gap = np.isnan(values)
        stored = self._rounded(np.where(is_gap, 0, values))
        for marker in self.markers:  # data must not come to read as a gap
            clashes = stored == marker
            stored[clashes] = self._beside(marker, above=values[clashes] >= marker)
        stored[is_gap] = self.missing[0]
        return stored

    def _beside(self, marker: float, above: Array) -> Array:
        """Return the value next to a marker that can be stored, on the side that each sample was."""
        if self.is_float:
            towards = np.where(above, np.inf, -np.inf).astype(self.dtype)
            return np.asarray(np.nextafter(self.dtype.type(marker), towards))
        lower = marker - 1 if marker > self.lowest else marker + 1
        upper = marker + 1 if marker < self.highest else marker - 1
        return np.where(above, upper, lower)

    def _rounded(self, values: Array) -> Array:
        if self.is_float:
            try:
                with np.errstate(over="raise"):
                    return values.astype(self.dtype, copy=False)
            except FloatingPointError:
                most = f"{float(np.finfo(self.dtype).max):.5g}, the most that {self.name} holds"
                raise Unsupported(f"the result has values beyond {most}; choose a wider --dtype") from None
        if values.dtype == self.dtype and not self.bits:
            return values
        if not np.isfinite(values).all():
            raise Unsupported(f"the result has gaps (NaN or infinity), which {self.name} cannot hold; keep floats")
        highest = self.highest + 1 - self.step
        whole = values.astype(np.result_type(values.dtype, self.float_dtype))
        whole = np.rint(whole, out=whole) if self.step == 1 else self.step * np.rint(whole / self.step)
        # The highest 64-bit integer rounds up as a float, and would then wrap round.
        limit = highest if float(highest) == highest else np.nextafter(float(highest), 0)
        return np.asarray(np.clip(whole, self.lowest, limit, out=whole), self.dtype)

    def encode_whole(self, values: Array) -> Array:
        """Return `encode` of a large array, without temporary copies of all of it."""
        stored = np.empty(values.shape, self.dtype)
        streaming.store(values, self.encode, stored, streaming.Execution(workers=1, progress=False))
        return stored
