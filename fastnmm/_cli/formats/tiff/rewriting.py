"""A TIFF file with other samples, and everything else as it was."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.formats.tiff import descriptions, directories, encoding, reduced, tags
from fastnmm._cli.formats.tiff.directories import Directory
from fastnmm._cli.formats.tiff.reading import Origin, Source
from fastnmm._cli.formats.tiff.reduced import Change
from fastnmm._cli.formats.tiff.tags import Tag

CLASSIC_LIMIT = 1 << 32  # bytes that a file can have without being a BigTIFF
DIRECTORY_SIZE = 1024  # bytes; more than a page's table takes


def rewrite(path: Path, recordings: Sequence[Recording]) -> None:
    source: Source = recordings[0].origin.source
    changes = {change.page.offset: change for recording in recordings for change in _changes(recording)}
    changes |= {change.page.offset: change for change in reduced.rebuilt(source, changes)}
    if all(fits_in_place(change.page, change.pixels.shape, change.coding.dtype) for change in changes.values()):
        _overwrite(path, source, changes)
    else:
        _rebuild(path, source, changes)


def _changes(recording: Recording) -> list[Change]:
    origin: Origin = recording.origin
    stack = origin.stack
    stored = recording.coding.encode_whole(recording.values)
    return [
        Change(page, stack.pixels, recording.coding, before, after)
        for (page, before), (_, after) in zip(stack.split(origin.samples), stack.split(stored), strict=True)
    ]


def fits_in_place(page: Any, shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether new samples can take the very bytes of the old ones."""
    return bool(page.is_final and page.shape == shape and page.dtype == dtype)


def _overwrite(path: Path, source: Source, changes: dict[int, Change]) -> None:
    """Nothing moves, so even the offsets inside a maker's private tags stay right."""
    shutil.copyfile(source.path, path)
    with path.open("r+b") as file:
        for change in changes.values():
            file.seek(change.page.dataoffsets[0])
            file.write(encoding.stored_planes(change).data)
        if not source.file.is_ome:
            return
        directory = directories.Reader(file).chain()[0]
    description = next(entry.value for entry in directory.entries if entry.code == Tag.DESCRIPTION)
    renamed = descriptions.renamed(description, source.path.name, path.name)
    if renamed != description:
        with type(source.file)(path, mode="r+") as written:
            written.pages.first.tags[Tag.DESCRIPTION].overwrite(renamed)


def _rebuild(path: Path, source: Source, changes: dict[int, Change]) -> None:
    """The samples of all pages come first, with nothing between them, as ImageJ needs. The directories follow."""
    with source.path.open("rb") as old, path.open("w+b") as new:
        reader = directories.Reader(old)
        chain = reader.chain()
        all_directories = list(directories.pages_in(chain))
        new.write(bytes(directories.HEADER_ROOM))
        offsets = {}
        # tifffile takes the pages of an uncompressed series to be adjacent, so the levels within them come after.
        in_chain = {directory.offset for directory in chain}
        for directory in sorted(all_directories, key=lambda directory: directory.offset not in in_chain):
            page = source.pages[directory.offset]
            change = changes.get(directory.offset)
            segments = encoding.encode(change, directory) if change else _old_segments(old, page)
            offsets[directory.offset] = [_append(new, segment) for segment in segments]
            if change:
                _update_descriptions(directory, source, path, change, changes)

        tag_bytes = sum(2 * len(entry.value) for directory in all_directories for entry in directory.entries)
        is_large = new.tell() + tag_bytes + DIRECTORY_SIZE * len(all_directories) >= CLASSIC_LIMIT
        dialect = dataclasses.replace(reader.dialect, is_big=reader.dialect.is_big or is_large)
        for directory in all_directories:
            _point_to_segments(directory, dialect, offsets[directory.offset])
        directories.Writer(new, dialect).finish(chain)


def _old_segments(file: BinaryIO, page: Any) -> list[bytes]:
    segments = []
    for offset, size in zip(page.dataoffsets, page.databytecounts, strict=False):
        file.seek(offset)
        segments.append(file.read(size))
    return segments


def _append(file: BinaryIO, segment: bytes) -> int:
    """Returns its offset, which is 0 for an absent tile."""
    offset = file.tell() if segment else 0
    file.write(segment)
    return offset


def _point_to_segments(directory: Directory, dialect: directories.Dialect, offsets: list[int]) -> None:
    for offsets_tag in tags.SEGMENT_TAGS:
        if offsets_tag in directory:
            described = len(directory.integers(offsets_tag))  # further planes may follow those
            directory.set_integers(offsets_tag, dialect.offset_type, offsets[:described])
            return


def _update_descriptions(
    directory: Directory, source: Source, path: Path, change: Change, changes: dict[int, Change]
) -> None:
    for number, entry in enumerate(directory.entries):
        if entry.code != Tag.DESCRIPTION:
            continue
        text = descriptions.reshaped(entry.value, change)
        if change.page.is_ome:
            text = descriptions.renamed(text, source.path.name, path.name)
            text = descriptions.retyped(text, list(changes.values()))
        directory.entries[number] = entry._replace(value=text)
