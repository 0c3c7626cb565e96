"""Drafts of the files that `formats` writes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fastnmm._cli import formats
from fastnmm._cli.drafts import replacing
from fastnmm._cli.formats import zarr


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """`replacing`, for a block that maps files. It must keep no reference to a map: Windows cannot rename its file."""
    is_zarr = formats.suffix_of(path) == ".zarr"
    with replacing(path, is_zarr=is_zarr) as draft:
        yield draft
    if is_zarr:
        zarr.announce(path)
