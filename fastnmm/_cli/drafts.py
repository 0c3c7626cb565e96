"""Writing that never leaves half a file, so that the output may be the input."""

import contextlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from fastnmm._cli.errors import decoding

ZARR_METADATA = {"zarr.json", ".zarray", ".zattrs"}
CHUNK_KEY_CHARACTERS = "c.0123456789"


@contextlib.contextmanager
def replacing(path: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """Yield a name to write to, which takes the place of `path` if the block succeeds.

    The draft has the name of `path`, in a hidden folder beside it. Scratch files may go in that folder too.
    """
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # a loop of links gets its own error here, and a RuntimeError from `resolve`
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if is_folder and is_zarr(target) and not is_zarr_group(target):  # it must hold the array and nothing else
        is_of_this_kind = not any(name.strip(CHUNK_KEY_CHARACTERS) for name in set(os.listdir(target)) - ZARR_METADATA)
    else:
        is_of_this_kind = not is_folder and target.is_file()
    if target.exists() and not is_of_this_kind:
        raise FileExistsError(f"will not replace {path}, which is no earlier output of this kind; choose another name")

    # A TemporaryDirectory would be left behind by a stop that came while it was being made or removed.
    folder = target.with_name(f".fastnmm-{secrets.token_hex(8)}.partial")
    try:
        folder.mkdir(stat.S_IRWXU)
        draft = folder / path.name
        yield draft
        _publish(draft, target)
        shutil.rmtree(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _publish(draft: Path, target: Path) -> None:
    """Rename a draft to its target. That may be the only copy of the data, so the draft goes to the disk first."""
    parts = [draft] if draft.is_file() else draft.rglob("*") if target.exists() else []
    for part in filter(Path.is_file, parts):
        with part.open("r+b") as file:
            os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)

    earlier = draft.with_name(f"{draft.name}.earlier")
    try:
        if target.is_dir():  # a folder cannot be renamed over another
            target.rename(earlier)
        draft.replace(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_zarr_group(path: Path) -> bool:
    if not (path / "zarr.json").is_file():
        return (path / ".zgroup").is_file()
    with decoding(path, "Zarr"):
        return bool(json.loads((path / "zarr.json").read_bytes())["node_type"] != "array")
