"""NumPy's `.npy` files, which are mapped, and so may be larger than memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import decoding
from fastnmm._cli.formats import colours
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.streaming import Execution
from fastnmm._types import Array

NAME = ".npy"
HOLDS_SEVERAL = False


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, "a .npy array"):
        values = np.lib.format.open_memmap(path, "r")
    yield [Recording(values, Encoding(values.dtype))]


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    return colours.standard(recording).unpacked().retyped(wanted)


def mapped_output(source: Recording, stored_as: Encoding, draft: Path) -> Array | None:
    """Return a mapped array for the estimate of a mapped file, or else None. It is the draft itself if that can be."""
    if not isinstance(source.values, np.memmap):
        return None
    dtype = source.encoding.float_dtype
    is_final = draft.suffix.lower() == NAME and stored_as.dtype == dtype
    path = draft if is_final else draft.with_name(f"{draft.name}.floats")
    return streaming.new_npy(path, source.values.shape, dtype, fortran=_is_fortran(source))


def _is_fortran(recording: Recording) -> bool:
    return isinstance(recording.values, np.memmap) and bool(np.isfortran(recording.values))


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    if path.exists():  # `mapped_output` put the estimate there
        return
    out = streaming.new_npy(path, recording.values.shape, recording.encoding.dtype, fortran=_is_fortran(recording))
    streaming.store(recording.values, recording.encoding.encode, out, execution)
