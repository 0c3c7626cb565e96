"""Copying the directories of a TIFF file, with each tag as the bytes that it has there.

tifffile reads them. Its writer leaves out Exif and GPS, and gives a copied rational tag twice its count, so the tables
are put together here.
"""

import functools
import io
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from tifffile import DATATYPE, TIFF, TiffFile, TiffFileError, TiffFormat, TiffPage, TiffTag

HEADER_SIZE = 16  # bytes; enough for a BigTIFF too
POINTING_TO_METADATA = 400, 34665, 34853, 40965  # the tags of the global, Exif, GPS and interoperability directories
OFFSET_TYPES = DATATYPE.LONG, DATATYPE.LONG8
DIRECTORY_TYPES = DATATYPE.IFD, DATATYPE.IFD8


class Entry(NamedTuple):
    code: int
    type: int
    value: bytes


class Directory(NamedTuple):
    entries: list[Entry]
    places: dict[int, Sequence[int]]  # the offsets and sizes of segments, by their tags
    links: dict[int, list["Directory"]]  # the directories that it points to, by their tags


def _tag_offsets(file: TiffFile, offset: int) -> range:
    """Return where the tags of a directory are. The link to the next directory is at the end of the range."""
    file.filehandle.seek(offset)
    (count,) = struct.unpack(file.tiff.tagnoformat, file.filehandle.read(file.tiff.tagnosize))
    first = offset + file.tiff.tagnosize
    return range(first, first + count * file.tiff.tagsize, file.tiff.tagsize)


def pages_from(file: TiffFile, offsets: Iterable[int], seen: set[int]) -> Iterator[TiffPage]:
    """Yield the pages at some offsets and those linked to them, unless they have been seen.

    Each is read in full, where tifffile's own list takes most pages to be like the first.
    """
    for offset in offsets:
        chain = set()
        while offset and offset not in seen:
            file.filehandle.seek(offset)
            page = TiffPage(file, len(seen))
            seen.add(offset)
            chain.add(offset)
            file.filehandle.seek(_tag_offsets(file, offset).stop)
            (offset,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
            if offset in chain:  # tifffile would follow a long loop for ever
                raise ValueError("its pages are linked in a loop")
            yield page


def entry_of(tag: TiffTag) -> Entry:
    """Return a tag's bytes. `TiffTag.astuple` would encode its value again, which strips text of its white space."""
    tag.parent.filehandle.seek(tag.valueoffset)
    return Entry(tag.code, tag.dtype, tag.parent.filehandle.read(tag.valuebytecount))


def integers(byte_order: str, code: int, field_type: int, numbers: Sequence[int]) -> Entry:
    letter = TIFF.DATA_FORMATS[field_type][-1]
    return Entry(code, field_type, struct.pack(f"{byte_order}{len(numbers)}{letter}", *numbers))


def copy_of(tags: Iterable[TiffTag], within: tuple[int, ...] = ()) -> Directory:
    """Return a directory with some tags, and with the directories of metadata that they point to."""
    directory = Directory([], {}, {})
    for tag in tags:
        is_known_pointer = tag.code in POINTING_TO_METADATA and tag.dtype in OFFSET_TYPES
        if not is_known_pointer and tag.dtype not in DIRECTORY_TYPES:
            directory.entries.append(entry_of(tag))
            continue
        # tifffile follows the pointers that it knows, and then has their target as the place of the value.
        offset = tag.valueoffset if tag.code in TIFF.TAG_READERS else tag.value
        try:
            inner = [TiffTag.fromfile(tag.parent, offset=at) for at in _tag_offsets(tag.parent, offset)]
        except (TiffFileError, struct.error, TypeError) as error:  # editors often leave such a pointer dangling
            warnings.warn(f"the directory of the tag {tag.name} is left out ({error})", stacklevel=1)
            continue
        if offset not in within:
            directory.links[tag.code] = [copy_of(inner, (*within, offset))]
    return directory


def write(file: BinaryIO, variant: TiffFormat, pages: Sequence[Directory]) -> None:
    """Add the directories and the header to a file that has its samples already, after `HEADER_SIZE` bytes."""
    order = variant.byteorder

    def append(data: bytes) -> int:
        """Write at the end, and return where. Everything but samples must begin on an even byte."""
        offset = file.seek(0, io.SEEK_END)
        file.write(bytes(offset % 2) + data)
        return offset + offset % 2

    append_once = functools.cache(append)  # pages often share a large value, such as a palette

    def table_of(directory: Directory) -> bytes:
        """Write all that does not fit in a directory's table, and return the table."""
        offsets = directory.places | {code: chain(linked) for code, linked in directory.links.items()}
        entries = [integers(order, code, OFFSET_TYPES[variant.is_bigtiff], offsets[code]) for code in offsets]
        entries += directory.entries
        table = struct.pack(variant.tagnoformat, len(entries))
        for code, field_type, value in sorted(entries, key=lambda entry: entry.code):
            count = len(value) // struct.calcsize(order + TIFF.DATA_FORMATS[field_type])
            if len(value) > variant.offsetsize:
                value = struct.pack(variant.offsetformat, append_once(value))
            table += struct.pack(variant.tagformat1, code, field_type) + struct.pack(variant.tagformat2, count, value)
        return table

    def chain(directories: Sequence[Directory]) -> list[int]:
        """Write directories that are linked in turn, and return their offsets."""
        tables = [table_of(directory) for directory in directories]
        offsets = [append(b"")]
        for number, table in enumerate(tables, start=1):
            offsets.append(offsets[-1] + len(table) + variant.offsetsize)
            file.write(table + struct.pack(variant.offsetformat, offsets[-1] if number < len(tables) else 0))
        return offsets[:-1]

    first_page = struct.pack(variant.offsetformat, chain(pages)[0])
    version = (variant.version, variant.offsetsize, 0) if variant.is_bigtiff else (variant.version,)
    file.seek(0)
    file.write((b"II" if order == "<" else b"MM") + struct.pack(order + "H" * len(version), *version) + first_page)
