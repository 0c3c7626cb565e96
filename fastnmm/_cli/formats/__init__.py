"""File formats. Each is a module with the names of `Format`, and a line in `FORMATS`."""

import contextlib
import importlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._cli.formats import zarr
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.streaming import Execution

# The module for each suffix, and the packages of the `io` extra that it imports. It is loaded only when it is needed.
FORMATS = {
    ".npy": ["npy"],
    ".zarr": ["zarr"],
    ".tif": ["tiff", "tifffile", "imagecodecs", "PIL"],
    ".tiff": ["tiff", "tifffile", "imagecodecs", "PIL"],
    ".png": ["png", "imagecodecs", "PIL"],
    ".jpg": ["jpeg", "PIL"],
    ".jpeg": ["jpeg", "PIL"],
    ".wav": ["wav", "soundfile"],
    ".flac": ["flac", "soundfile"],
}


class Format(Protocol):
    NAME: str
    HOLDS_SEVERAL: bool  # recordings of different shapes, in one file

    def read(self, path: Path) -> contextlib.AbstractContextManager[list[Recording]]:
        """Yield what a file holds. Refuse, by name, any variant that is not known to be read rightly."""

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        """Return a recording with the same meaning, in a form that this format holds, and with the wanted dtype.

        This is called on the input, so that `Unsupported` comes before any work, and again on the result.
        """

    def write(self, path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
        """Store converted recordings. Those from this format keep everything of their file but the samples."""


def suffix_of(path: Path) -> str:
    """Return the suffix of a file's format. A member of a Zarr group needs none of its own."""
    is_unnamed_member = path.suffix.lower() not in FORMATS and zarr.is_group(path.parent)
    return ".zarr" if zarr.is_node(path) or is_unnamed_member else path.suffix.lower()


def format_of(path: Path, suffixes: Collection[str] = FORMATS) -> Format:
    suffix = suffix_of(path)
    if suffix not in suffixes:
        raise ValueError(f"{path} is not in a format that this command knows; use one of {', '.join(suffixes)}")
    module, *packages = FORMATS[suffix]
    for package in packages:
        require(package, "io", f"a {suffix} file")
    return importlib.import_module(f"{__name__}.{module}")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a draft of `path`. The block must leave no file mapped, since Windows could not then rename it."""
    is_zarr = suffix_of(path) == ".zarr"
    with replacing(path, is_zarr=is_zarr) as draft:
        yield draft
    if is_zarr:
        zarr.reconsolidate(path)
