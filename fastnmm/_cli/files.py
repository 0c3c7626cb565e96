"""Reading with one-line errors, and writing that never leaves half a file."""

import contextlib
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Unsupported(ValueError):
    """An undamaged file that holds something we cannot work on."""


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}: install fastnmm with its '{extra}' extra") from error


@contextlib.contextmanager
def decoding(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a decoder raises into an error that names the file."""
    path.stat()
    try:
        yield
    except (Unsupported, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"cannot read {path} as {kind} ({error}); if it is truncated or damaged, copy or save it again"
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a place to write, which takes the place of `path` if the block succeeds."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    is_zarr_array = path.suffix.lower() == ".zarr" and _holds_only_a_zarr_array(target)
    if target.exists() and not (is_zarr_array or (target.is_file() and path.suffix.lower() != ".zarr")):
        raise FileExistsError(
            f"will not replace {path}, which is not an earlier output of this kind; choose another name"
        )
    with tempfile.TemporaryDirectory(prefix=".fastnmm-", suffix=".partial", dir=target.parent) as folder:
        draft, earlier = Path(folder, "draft"), Path(folder, "earlier")
        yield draft
        if draft.is_file():
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        try:
            if is_zarr_array:  # a folder cannot be renamed over another
                target.rename(earlier)
            draft.replace(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)


def _holds_only_a_zarr_array(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = {entry.name for entry in folder.iterdir()}
    others = {name for name in names - {"zarr.json", ".zarray", ".zattrs", "c"} if name.strip("c.0123456789")}
    described = folder / "zarr.json"
    return not others and (
        ".zarray" in names or (described.is_file() and json.loads(described.read_bytes()).get("node_type") == "array")
    )
