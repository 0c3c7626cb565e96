"""File formats. Each is a subclass of `Format`, and a line in `FORMATS`."""

import pkgutil
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.drafts import is_zarr, is_zarr_group, replacing
from fastnmm._cli.errors import decoding, require
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.report import Report
from fastnmm._inputs import checks
from fastnmm._types import Array

# For each suffix: its class, which is loaded only when it is needed, its extra, and the packages that it imports.
FORMATS = {
    ".npy": [":Npy", ""],
    ".zarr": [".zarr:Zarr", "scale", "zarr"],
    ".tif": [".tiff:Tiff", "io", "tifffile", "imagecodecs", "PIL"],
    ".tiff": [".tiff:Tiff", "io", "tifffile", "imagecodecs", "PIL"],
    ".png": [".pictures:Png", "io", "imagecodecs", "PIL"],
    ".jpg": [".pictures:Jpeg", "io", "imagecodecs", "PIL"],
    ".jpeg": [".pictures:Jpeg", "io", "imagecodecs", "PIL"],
    ".wav": [".sounds:Wav", "io", "soundfile"],
    ".flac": [".sounds:Flac", "io", "soundfile"],
}


class Format:
    """A reader and writer of one kind of file. One that has read a file keeps all else of it, to write it again."""

    name: str
    write: Callable[..., None]  # takes a path and a converted recording, or for TIFF several

    def read(self, path: Path) -> list[Recording]:
        """Return what a file holds. Refuse, by name, any variant that is not known to be read rightly."""
        raise NotImplementedError

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        """Return a recording with the same meaning, in a form that this format holds, and with the wanted dtype.

        This is called on the input, so that `Unsupported` comes before any work, and again on the result.
        """
        return recording.standard().unpacked().retyped(wanted)

    def finish(self, path: Path) -> None:
        """Do whatever is left once a file has taken its place."""

    def numbers_in(self, path: Path) -> list[Recording]:
        """Read a file that must hold numbers, and name it in any error."""
        with decoding(path, self.name):
            recordings = self.read(path)
        for recording in recordings:
            checks.numeric_dtype(recording.encoding.dtype, str(path), complex_ok=True)
        return recordings


class Npy(Format):
    """NumPy's own files, which are mapped, and so may be larger than memory."""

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


Job = Callable[[list[Recording], Format, Path], Report]  # takes the input's arrays, and OUT's format and draft


def suffix_of(path: Path) -> str:
    """Return the suffix of a file's format. A member of a Zarr group needs none of its own."""
    is_unnamed_member = path.suffix.lower() not in FORMATS and is_zarr_group(path.parent)
    return ".zarr" if is_zarr(path) or is_unnamed_member else path.suffix.lower()


def format_of(path: Path, suffixes: Collection[str] = FORMATS) -> Format:
    suffix = suffix_of(path)
    if suffix not in suffixes:
        raise ValueError(f"{path} is not in a format that this command knows; use one of {', '.join(suffixes)}")
    name, extra, *packages = FORMATS[suffix]
    for package in packages:
        require(package, extra, f"a {suffix} file")
    kind: type[Format] = pkgutil.resolve_name(f"{__name__}{name}")
    return kind()


def transform(path: Path, output: Path, job: Job, suffixes: Collection[str] = FORMATS) -> Report:
    """Make one file from another. The job must leave no file mapped, since Windows could not then rename it."""
    source = format_of(path, suffixes)
    target = format_of(output, suffixes)
    with replacing(output, is_folder=target.name == "Zarr") as draft:
        figures = job(source.numbers_in(path), source if source.name == target.name else target, draft)
    target.finish(output)
    return figures
