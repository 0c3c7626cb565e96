"""The directories of a TIFF file, with each tag as the bytes that it has there.

tifffile decodes tags, and writes only those that it can encode again. Copying their bytes keeps every one.
"""

import io
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from fastnmm._cli.formats.tiff.tags import POINTING_TO_DIRECTORIES, Tag

SHORT, LONG, DIRECTORY, LONG8, DIRECTORY8 = 3, 4, 13, 16, 18  # field types
INTEGER_FORMATS = {1: "B", SHORT: "H", LONG: "I", DIRECTORY: "I", LONG8: "Q", DIRECTORY8: "Q"}
TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
TYPE_SIZES[129] = 1  # Exif 3's UTF-8
BYTE_ORDERS = {b"II": "<", b"MM": ">"}
CLASSIC_VERSION, BIG_VERSION = 42, 43
HEADER_ROOM = 16  # bytes; enough for either version
DEEPEST = 8  # directories within directories; real files have three at most


class Entry(NamedTuple):
    code: int
    type: int
    value: bytes


@dataclass
class Directory:
    byte_order: str
    offset: int  # in the file that it was read from
    entries: list[Entry] = field(default_factory=list)
    children: dict[int, list[list["Directory"]]] = field(default_factory=dict)  # the chains that a tag points to

    def __contains__(self, code: int) -> bool:
        return any(entry.code == code for entry in self.entries)

    def entry(self, code: int) -> Entry:
        return {entry.code: entry for entry in self.entries}[code]

    def integers(self, code: int) -> list[int]:
        entry = self.entry(code)
        return [number for (number,) in struct.iter_unpack(self.byte_order + INTEGER_FORMATS[entry.type], entry.value)]

    def drop(self, codes: Collection[int]) -> None:
        self.entries = [entry for entry in self.entries if entry.code not in codes]

    def set_integers(self, code: int, field_type: int, numbers: Sequence[int]) -> None:
        self.drop({code})
        value = struct.pack(f"{self.byte_order}{len(numbers)}{INTEGER_FORMATS[field_type]}", *numbers)
        self.entries.append(Entry(code, field_type, value))


def pages_in(chain: Iterable[Directory]) -> Iterator[Directory]:
    """The directories that may hold an image, each followed by those within it."""
    for directory in chain:
        yield directory
        for within in directory.children.get(Tag.SUB_DIRECTORIES, []):
            yield from pages_in(within)


@dataclass(frozen=True)
class Dialect:
    """The sizes of a file's fields, which BigTIFF doubles."""

    byte_order: str
    is_big: bool

    @property
    def offset_type(self) -> int:
        return LONG8 if self.is_big else LONG

    @property
    def offset(self) -> struct.Struct:
        return struct.Struct(self.byte_order + INTEGER_FORMATS[self.offset_type])

    @property
    def entry_count(self) -> struct.Struct:
        return struct.Struct(self.byte_order + ("Q" if self.is_big else "H"))

    @property
    def entry(self) -> struct.Struct:
        """The code, the type, the count, and the value if it fits, or else its offset."""
        return struct.Struct(self.byte_order + ("HHQ8s" if self.is_big else "HHI4s"))

    @property
    def signature(self) -> bytes:
        mark = b"II" if self.byte_order == "<" else b"MM"
        if self.is_big:
            return mark + struct.pack(self.byte_order + "HHH", BIG_VERSION, self.offset.size, 0)
        return mark + struct.pack(self.byte_order + "H", CLASSIC_VERSION)


class Reader:
    """Raises `ValueError` for a structure that runs past the end of its file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self._seen: set[int] = set()
        self._values: dict[tuple[int, int], bytes] = {}  # pages often share a large value, such as a palette
        dialects = [Dialect(order, is_big) for order in BYTE_ORDERS.values() for is_big in (False, True)]
        start = self._read(0, min(HEADER_ROOM, self._size))
        matching = [dialect for dialect in dialects if start.startswith(dialect.signature)]
        if not matching:
            raise ValueError("it does not begin like one")
        self.dialect = matching[0]

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise ValueError("its tags run past its end")
        self._file.seek(offset)
        return self._file.read(size)

    def _number(self, offset: int, layout: struct.Struct) -> int:
        return int(layout.unpack(self._read(offset, layout.size))[0])

    def chain(self) -> list[Directory]:
        """The file's directories, in order."""
        first = self._number(len(self.dialect.signature), self.dialect.offset)
        if not first:
            raise ValueError("it has no pages")
        return self._chain(first, depth=0, linked=True)

    def _chain(self, offset: int, depth: int, linked: bool) -> list[Directory]:
        chain = []
        while offset and offset not in self._seen:
            self._seen.add(offset)
            directory, link_at = self._directory(offset)
            chain.append(directory)
            offset = self._number(link_at, self.dialect.offset) if linked else 0
        for directory in chain:
            self._follow_pointers(directory, depth)
        return chain

    def _directory(self, offset: int) -> tuple[Directory, int]:
        """A directory, and where the offset of the next one is."""
        dialect = self.dialect
        table_at = offset + dialect.entry_count.size
        table = self._read(table_at, self._number(offset, dialect.entry_count) * dialect.entry.size)
        directory = Directory(dialect.byte_order, offset)
        for code, field_type, count, inline in dialect.entry.iter_unpack(table):
            if field_type not in TYPE_SIZES:  # the specification tells readers to pass over these
                continue
            size = count * TYPE_SIZES[field_type]
            value = inline[:size] if size <= len(inline) else self._value(dialect.offset.unpack(inline)[0], size)
            directory.entries.append(Entry(code, field_type, value))
        return directory, table_at + len(table)

    def _value(self, offset: int, size: int) -> bytes:
        if (offset, size) not in self._values:
            self._values[offset, size] = self._read(offset, size)
        return self._values[offset, size]

    def _follow_pointers(self, directory: Directory, depth: int) -> None:
        for code, field_type, _ in directory.entries:
            is_offset = field_type in (LONG, LONG8) and code in POINTING_TO_DIRECTORIES
            if not is_offset and field_type not in (DIRECTORY, DIRECTORY8):
                continue
            if depth == DEEPEST:
                raise ValueError(f"it has directories more than {DEEPEST} deep")
            holds_pages = code == Tag.SUB_DIRECTORIES
            offsets = directory.integers(code)
            # Writers often both list pages and link them. Each is read once, as the head of its own chain.
            unseen = [offset for offset in dict.fromkeys(offsets) if offset not in self._seen]
            self._seen.update(unseen)
            chains = []
            for offset in unseen:
                self._seen.remove(offset)
                try:
                    chains.append(self._chain(offset, depth + 1, linked=holds_pages))
                except ValueError:
                    if holds_pages:  # editors often leave Exif's pointer dangling, and the picture is none the worse
                        raise
            directory.children[code] = [chain for chain in chains if chain]
        directory.drop(directory.children)


class Writer:
    """Adds directories to a file that has its samples already, after `HEADER_ROOM` bytes."""

    def __init__(self, file: BinaryIO, dialect: Dialect) -> None:
        self._file = file
        self._dialect = dialect
        self._offsets: dict[bytes, int] = {}  # of the values that have been written

    def finish(self, chain: Sequence[Directory]) -> None:
        first = self._chain(chain)
        self._file.seek(0)
        self._file.write(self._dialect.signature + self._dialect.offset.pack(first))

    def _append(self, data: bytes) -> int:
        offset = self._file.seek(0, io.SEEK_END)
        padding = offset % 2  # everything but samples must begin on an even byte
        self._file.write(bytes(padding) + data)
        return offset + padding

    def _chain(self, chain: Sequence[Directory]) -> int:
        """Returns the offset of the first."""
        dialect = self._dialect
        tables = [self._table(directory) for directory in chain]
        first = offset = self._append(b"")
        for number, table in enumerate(tables, start=1):
            offset += len(table) + dialect.offset.size
            self._file.write(table + dialect.offset.pack(offset if number < len(tables) else 0))
        return first

    def _table(self, directory: Directory) -> bytes:
        dialect = self._dialect
        for code, chains in directory.children.items():
            if chains:
                directory.set_integers(code, dialect.offset_type, [self._chain(chain) for chain in chains])

        table = dialect.entry_count.pack(len(directory.entries))
        for code, field_type, value in sorted(directory.entries, key=lambda entry: entry.code):
            inline = value
            if len(value) > dialect.offset.size:
                if value not in self._offsets:
                    self._offsets[value] = self._append(value)
                inline = dialect.offset.pack(self._offsets[value])
            table += dialect.entry.pack(code, field_type, len(value) // TYPE_SIZES[field_type], inline)
        return table
