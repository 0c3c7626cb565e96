"""NumPy's `.npy` files, which are mapped, and so may be larger than memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import decoding
from fastnmm._cli.formats import colours
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.streaming import Array, Effort

NAME = ".npy"
HOLDS_SEVERAL = False


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, "a .npy array"):
        values = np.lib.format.open_memmap(path, "r")
    yield [Recording(values, Coding(values.dtype))]


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    return colours.standard(recording).unpacked().retyped(wanted)


def room_for_floats(source: Recording, stored_as: Coding, draft: Path) -> Array | None:
    """Where to put an estimate of a mapped file, since it may not fit in memory: in the draft itself if that can be."""
    if not isinstance(source.values, np.memmap):
        return None
    dtype = source.coding.float_dtype
    is_final = draft.suffix.lower() == NAME and stored_as.dtype == dtype
    path = draft if is_final else draft.with_name(f"{draft.name}.floats")
    return streaming.new_npy(path, source.values.shape, dtype, fortran=_is_fortran(source))


def _is_fortran(recording: Recording) -> bool:
    return isinstance(recording.values, np.memmap) and bool(np.isfortran(recording.values))


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    if path.exists():  # it was the room for the floats
        return
    out = streaming.new_npy(path, recording.values.shape, recording.coding.dtype, fortran=_is_fortran(recording))
    streaming.store(recording.values, recording.coding.encode, out, effort)
