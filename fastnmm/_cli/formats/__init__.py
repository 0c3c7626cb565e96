"""File formats. Each is a module with the names of `Format`, and a line in `FORMATS`."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from fastnmm._cli.formats import flac, jpeg, npy, png, tiff, wav, zarr
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.streaming import Effort


class Format(Protocol):
    NAME: str
    HOLDS_SEVERAL: bool  # recordings of different shapes, in one file

    def read(self, path: Path) -> AbstractContextManager[list[Recording]]:
        """What a file holds. Whatever we do not understand is refused here, by name."""

    def adopt(self, recording: Recording, wanted: Coding | None) -> Recording:
        """The same meaning, in a form that this format holds, with the dtype that is wanted; or `Unsupported`.

        This is called on the input, so that a refusal comes before any work, and again on the result.
        """

    def write(self, path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
        """Store adopted recordings. Those that came from this format keep everything of their file but the samples."""


FORMATS: dict[str, Format] = {
    ".npy": npy,
    ".zarr": zarr,
    ".tif": tiff,
    ".tiff": tiff,
    ".png": png,
    ".jpg": jpeg,
    ".jpeg": jpeg,
    ".wav": wav,
    ".flac": flac,
}


def suffix_of(path: Path) -> str:
    """The suffix of a file's format. A member of a Zarr group needs none of its own."""
    is_unnamed_member = path.suffix.lower() not in FORMATS and zarr.is_group(path.parent)
    return ".zarr" if zarr.is_node(path) or is_unnamed_member else path.suffix.lower()


def format_of(path: Path, suffixes: Collection[str] = FORMATS) -> Format:
    suffix = suffix_of(path)
    if suffix not in suffixes:
        raise ValueError(f"{path} is not in a format that this command knows; use one of {', '.join(suffixes)}")
    return FORMATS[suffix]
