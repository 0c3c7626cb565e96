"""NumPy's `.npy` files, which are mapped, and so may be larger than memory."""

from pathlib import Path

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._types import Array


class Npy(Format):
    name = ".npy"

    def read(self, path: Path) -> list[Recording]:
        values = np.lib.format.open_memmap(path, "r")
        return [Recording(values, Encoding(values.dtype))]

    def write(self, path: Path, recording: Recording) -> None:
        if not path.exists():  # or else `mapped_output` put the estimate there
            out = streaming.new_npy(path, recording.values, recording.encoding.dtype)
            streaming.store(recording.values, recording.encoding.encode, out)


def mapped_output(source: Recording, stored_as: Encoding, draft: Path) -> Array | None:
    """Return a mapped array for the estimate of a mapped file, or else None. It is the draft itself if that can be."""
    if not isinstance(source.values, np.memmap):
        return None
    dtype = source.encoding.float_dtype
    is_final = draft.suffix.lower() == Npy.name and stored_as.dtype == dtype
    return streaming.new_npy(draft if is_final else draft.with_name(f"{draft.name}.floats"), source.values, dtype)
