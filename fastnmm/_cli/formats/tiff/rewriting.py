"""A TIFF file with other samples, and everything else as it was. tifffile lays out and compresses the samples.

Pyramid levels and thumbnails are made again from the result.
"""

import collections
import io
import json
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast
from xml.sax.saxutils import escape

import numpy as np
import tifffile
from tifffile import DATATYPE, PHOTOMETRIC, PREDICTOR, TIFF, TiffFile, TiffPage

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats.recording import ColourSpace, Encoding, Recording
from fastnmm._cli.formats.tiff import directories, reading
from fastnmm._cli.formats.tiff.directories import Entry
from fastnmm._cli.formats.tiff.reading import Original, PixelFormat, Source
from fastnmm._cli.streaming import Execution
from fastnmm._engine.tasks import thread_count
from fastnmm._types import Array

CLASSIC_LIMIT = 1 << 32  # bytes that a file can have without being a BigTIFF
DIRECTORY_SIZE = 1024  # bytes; more than a page's table takes
TILE_STEP = 16  # a tile's sides must be multiples of this
# Makers whose metadata holds offsets into the file, which we cannot follow if the samples move; by tifffile's flags.
FIXED_IN_PLACE = {"lsm": "Zeiss LSM", "stk": "MetaMorph STK", "ndpi": "Hamamatsu NDPI", "sis": "Olympus SIS"}
OME_TYPES = {name: name.encode() for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")}
OME_TYPES |= {"float32": b"float", "float64": b"double", "complex64": b"complex", "complex128": b"double-complex"}
OME_PIXELS = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")

# The tags that we act on. Every other is copied without being understood.
WIDTH, BITS_PER_SAMPLE, INTERPRETATION, DESCRIPTION, SAMPLES_PER_PIXEL, SUB_PAGES = 256, 258, 262, 270, 277, 330
SEGMENT_TAGS = {324: 325, 273: 279, 513: 514}  # the offsets of tiles, strips or old JPEG, and their sizes
OF_THE_LAYOUT = {256, 257, 258, 259, 277, 278, 284, 317, 322, 323, 339, 32997, 32998}  # taken from the encoder
OF_THE_OLD_CODEC = {266, 288, 289, 292, 293, 347, *range(512, 522), 50674}  # bit order, free space, fax, JPEG, LERC
OF_THE_OLD_DTYPE = {280, 281, 301, 340, 341}  # the range of the samples, and a table with an entry for each value
OF_THE_OLD_COLOURS = {320, 529, 530, 531, 532}  # a palette, and YCbCr

SHAPE_SLACK = 0.02  # a copy's proportions may be off by this share, and by a pixel, through rounding or padding


class _Change(NamedTuple):
    """New samples for a page. Both arrays have its planes along a first axis."""

    page: TiffPage
    pixels: PixelFormat
    encoding: Encoding  # of the new samples
    before: Array  # at full size, even for a reduced page
    after: Array

    @property
    def is_retyped(self) -> bool:
        return (self.encoding.dtype, self.encoding.bits) != (self.pixels.dtype, self.pixels.bits)


class _Stored(NamedTuple):
    """A page whose samples are in the new file."""

    dropped: Collection[int]  # the tags of the old page that no longer hold
    added: list[Entry]
    places: dict[int, Sequence[int]]  # the offsets and sizes of its segments, by their tags


def check(recording: Recording, original: Original, encoding: Encoding) -> None:
    """Refuse an encoding in which the recording's file could not keep its metadata."""
    source, stack, _ = original
    space = recording.appearance and recording.appearance.space
    is_retyped = encoding is not recording.encoding
    if is_retyped and space in (ColourSpace.LAB, ColourSpace.YCBCR):
        raise Unsupported(f"a TIFF in {space.name} must keep its dtype; write .npy or Zarr for {encoding.name}")
    if is_retyped and source.file.is_ome and encoding.dtype.name not in OME_TYPES:
        raise Unsupported(f"OME-TIFF cannot hold {encoding.name}; --dtype must be in {', '.join(OME_TYPES)}")
    maker = next((name for flag, name in FIXED_IN_PLACE.items() if getattr(source.file, f"is_{flag}")), None)
    if maker and not all(_fits_in_place(page, stack.pixels, encoding) for page in stack.pages if page):
        raise Unsupported(
            f"a {maker} file keeps its metadata only if it is uncompressed and keeps its dtype; write .npy or Zarr"
        )


def _fits_in_place(page: TiffPage, pixels: PixelFormat, encoding: Encoding) -> bool:
    """Return whether the new samples can be written over the old ones, byte for byte."""
    return bool(page.is_final and page.dataoffsets[0] and page.shape == pixels.shape and page.dtype == encoding.dtype)


def rewrite(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    changes = {}
    for recording in recordings:
        source, stack, samples = cast(Original, recording.original)
        for (page, before), (_, values) in zip(stack.split(samples), stack.split(recording.values), strict=True):
            if np.isnan(values).any():  # what lies under a mask stays as it was
                values = np.where(np.isnan(values), recording.encoding.decoded(before), values)
            after = recording.encoding.encode_whole(values)
            changes[page.offset] = _Change(page, stack.pixels, recording.encoding, before, after)
    changes |= {change.page.offset: change for change in _reduced_copies(source, changes)}

    if all(_fits_in_place(change.page, change.pixels, change.encoding) for change in changes.values()):
        _overwrite(path, source, changes.values())
    else:
        _rebuild(path, source, changes, thread_count(execution.workers))


def _stored_planes(change: _Change) -> Array:
    planes = reading.with_chroma_signs_flipped(change.after, change.pixels)
    return np.ascontiguousarray(planes, planes.dtype.newbyteorder(change.page.parent.byteorder))


def _overwrite(path: Path, source: Source, changes: Collection[_Change]) -> None:
    """Copy a file, and replace its samples. Nothing moves, so even offsets inside a maker's private tags stay right."""
    shutil.copyfile(source.file.filehandle.path, path)
    with path.open("r+b") as file:
        for change in changes:
            file.seek(change.page.dataoffsets[0])
            file.write(_stored_planes(change).data)
    if source.file.is_ome:
        description = directories.entry_of(source.file.pages.first.tags[DESCRIPTION]).value
        renamed = _renamed(description, source.file.filename, path.name)
        if renamed != description:
            with TiffFile(path, mode="r+") as written:
                written.pages.first.tags[DESCRIPTION].overwrite(renamed)


def _rebuild(path: Path, source: Source, changes: dict[int, _Change], workers: int) -> None:
    """Write the samples of all pages, with nothing between them as ImageJ needs, and then their directories."""
    with path.open("wb") as file:
        file.write(bytes(directories.HEADER_SIZE))
        stored = {}
        # tifffile takes the pages of an uncompressed series to be adjacent, so the levels within them come after.
        for offset in sorted(source.pages, key=source.parents.__contains__):
            page = source.pages[offset]
            stored[offset] = (
                _encode(file, changes[offset], workers) if offset in changes else _copy_segments(file, page)
            )

        # Exif and the new offsets are allowed for by counting the tags twice.
        tag_bytes = sum(2 * tag.valuebytecount for page in source.pages.values() for tag in page.tags)
        is_large = file.tell() + tag_bytes + DIRECTORY_SIZE * len(stored) >= CLASSIC_LIMIT
        big = TIFF.BIG_LE if source.file.byteorder == "<" else TIFF.BIG_BE
        writer = directories.Writer(file, big if is_large else source.file.tiff)

        within: dict[int | None, list[list[Entry]]] = {}  # the directories in each page, and in None those of the file
        for offset in sorted(source.pages, key=lambda offset: offset not in source.parents):
            dropped, added, places = stored[offset]
            dropped = {*dropped, SUB_PAGES, *SEGMENT_TAGS, *SEGMENT_TAGS.values()}
            entries = [*writer.copies(tag for tag in source.pages[offset].tags if tag.code not in dropped), *added]
            entries += [writer.offsets(code, numbers) for code, numbers in places.items()]
            if offset in within:
                entries.append(writer.offsets(SUB_PAGES, writer.chain(within[offset])))
            for number, entry in enumerate(entries):
                if entry.code == DESCRIPTION and offset in changes:
                    text = _new_description(entry.value, changes[offset], changes.values(), path.name)
                    entries[number] = entry._replace(value=text)
            within.setdefault(source.parents.get(offset), []).append(entries)
        writer.finish(writer.chain(within[None])[0])


def _copy_segments(file: BinaryIO, page: TiffPage) -> _Stored:
    """Append a page's segments as they are, and return where."""
    old = page.parent.filehandle
    offsets = []
    for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
        offsets.append(file.tell() if size else 0)  # 0 is an absent tile
        old.seek(offset)
        file.write(old.read(size))
    tag = next((code for code in SEGMENT_TAGS if code in page.tags), None)
    return _Stored((), [], {tag: offsets, SEGMENT_TAGS[tag]: page.databytecounts} if tag else {})


def _encode(file: BinaryIO, change: _Change, workers: int) -> _Stored:
    """Append a page's new samples, and return where, with the tags that change."""
    page, pixels, encoding, _, _ = change
    byte_order = page.parent.byteorder
    first, *undescribed = _stored_planes(change)
    samples, options = _encoder_arguments(change, first)
    scratch = io.BytesIO()
    tifffile.imwrite(scratch, samples, photometric="minisblack", byteorder=byte_order, maxworkers=workers, **options)
    scratch.seek(0)
    with TiffFile(scratch) as encoded:
        places = _copy_segments(file, encoded.pages.first).places
        added = {tag.code: directories.entry_of(tag) for tag in encoded.pages.first.tags if tag.code in OF_THE_LAYOUT}
    file.writelines(plane.data for plane in undescribed)

    dropped = {INTERPRETATION, *OF_THE_LAYOUT, *OF_THE_OLD_CODEC}
    if pixels.photometric != page.photometric:  # YCbCr or a palette has become RGB
        dropped |= OF_THE_OLD_COLOURS | OF_THE_OLD_DTYPE
    if change.is_retyped:
        dropped |= OF_THE_OLD_DTYPE
    # ImageJ finds the tint of wider samples in the palette's tag, though they are then marked as grey.
    is_wide_tint = change.is_retyped and pixels.photometric == PHOTOMETRIC.PALETTE
    shorts = {INTERPRETATION: [PHOTOMETRIC.MINISBLACK if is_wide_tint else pixels.photometric]}
    if encoding.bits:  # tifffile saw rows of bytes
        added[WIDTH] = directories.integers(byte_order, WIDTH, DATATYPE.LONG, [page.imagewidth])
        shorts |= {SAMPLES_PER_PIXEL: [page.samplesperpixel], BITS_PER_SAMPLE: [encoding.bits] * page.samplesperpixel}
    added |= {code: directories.integers(byte_order, code, DATATYPE.SHORT, numbers) for code, numbers in shorts.items()}
    return _Stored(dropped, list(added.values()), places)


def _encoder_arguments(change: _Change, plane: Array) -> tuple[Array, dict[str, Any]]:
    """Return what to hand to tifffile, and the options that lay it out and compress it as the old samples were."""
    page = change.page
    axes = change.pixels.axes
    compression = reading.compression_of(page)
    is_writable = compression in reading.WITH_PREDICTOR | reading.WITHOUT_PREDICTOR
    options = {
        "compression": compression if is_writable else "ADOBE_DEFLATE",
        "planarconfig": None if "S" not in axes else "contig" if axes.endswith("S") else "separate",
        "volumetric": "Z" in axes,
        "rowsperstrip": page.rowsperstrip or None,
        "metadata": None,
    }
    if change.encoding.bits:  # tifffile packs narrow integers only if it does not compress them
        if axes.endswith("S"):
            plane = plane.reshape(*plane.shape[:-2], -1)
            options["planarconfig"] = None
        big_endian = plane.astype(plane.dtype.newbyteorder(">"))
        bits = np.unpackbits(big_endian[..., None].view(np.uint8), axis=-1)[..., -change.encoding.bits :]
        return np.packbits(bits.reshape(*plane.shape[:-1], -1), axis=-1), options

    if page.is_tiled and not page.tilelength % TILE_STEP and not page.tilewidth % TILE_STEP:
        options["tile"] = page.tile
    has_predictor = page.predictor != PREDICTOR.NONE and compression in reading.WITH_PREDICTOR
    options["predictor"] = has_predictor and (plane.itemsize < 8 or plane.dtype.kind == "f")  # tifffile picks its kind
    return plane, options


def _new_description(description: bytes, change: _Change, all_changes: Collection[_Change], new_name: str) -> bytes:
    """Return the description of a changed page, for a file with a new name."""
    page = change.page
    if page.is_ome:
        return _retyped(_renamed(description, page.parent.filename, new_name), all_changes)
    if change.pixels.shape == page.shape or not description.startswith(b'{"') or not page.is_shaped:
        return description
    # tifffile's own gives the shape of the array, which gains an axis when a palette becomes colours.
    fields = json.loads(description.rstrip(b"\0"))
    leading = len(fields["shape"]) - len(page.shape)
    fields["shape"] = [*fields["shape"][:leading], *change.pixels.shape]
    if "axes" in fields:
        fields["axes"] = fields["axes"][:leading] + change.pixels.axes
    return json.dumps(fields).encode() + b"\0"


def _renamed(description: bytes, old_name: str, new_name: str) -> bytes:
    """Return OME-XML that names the new file for each plane. A reader would fetch the noisy ones from the old."""
    old, new = (
        b'FileName="%s"' % escape(name, {'"': "&quot;"}).encode(errors="replace") for name in (old_name, new_name)
    )
    return description.replace(old, new)


def _retyped(description: bytes, changes: Collection[_Change]) -> bytes:
    """Return OME-XML with the new type of each image. Images that had one type must still have one."""
    new_types = {OME_TYPES.get(change.pixels.dtype.name): change.encoding for change in changes if change.is_retyped}

    def with_new_type(element: re.Match[bytes]) -> bytes:
        old = re.search(rb"""(\sType=["'])([\w-]+)""", element[0])
        encoding = old and new_types.get(b"uint8" if old[2] == b"bit" else old[2].lower())
        if not old or not encoding:
            return element[0]
        text = element[0].replace(old[0], old[1] + OME_TYPES[encoding.dtype.name])
        return re.sub(rb"""(\sSignificantBits=["'])\d+""", rb"\g<1>%d" % encoding.depth, text)

    return OME_PIXELS.sub(with_new_type, description)


def _reduced_copies(source: Source, changes: dict[int, _Change]) -> Iterator[_Change]:
    """Yield the change to each reduced page that is a copy of a changed one."""
    for page, full in _with_full_pages(source, changes):
        is_the_same = not full.is_retyped and np.array_equal(full.before, full.after, equal_nan=True)
        if is_the_same or not _has_proportions_of(page, full.page) or "Z" in page.axes + full.pixels.axes:
            continue
        try:
            yield _reduced_copy(full, page)
        except (ValueError, RuntimeError) as error:  # an exotic or damaged thumbnail is no reason to refuse the picture
            warnings.warn(f"a reduced copy of the picture is left as it was: {error}", stacklevel=1)


def _with_full_pages(source: Source, changes: dict[int, _Change]) -> Iterator[tuple[TiffPage, _Change]]:
    """Yield each reduced page with the change to the page that it shows: as recorded, or else by their order."""
    in_order = [changes[offset] for offset in source.pages if offset in changes]
    latest = in_order[0]
    levels = collections.defaultdict(list)
    for offset, page in source.pages.items():
        latest = changes.get(offset, latest)
        if offset in source.reduced:
            levels[page.shape].append((page, latest))
    for level in levels.values():
        for number, (page, preceding) in enumerate(level):
            by_order = in_order[number] if len(level) == len(in_order) else preceding
            yield page, changes.get(source.reduced[page.offset] or 0, by_order)


def _has_proportions_of(page: TiffPage, full: TiffPage) -> bool:
    across = page.imagewidth / full.imagewidth
    down = page.imagelength / full.imagelength
    a_pixel = 1 / full.imagewidth + 1 / full.imagelength
    return bool(max(across, down) <= 1 and abs(across - down) <= a_pixel + SHAPE_SLACK * across)


def _reduced_copy(full: _Change, page: TiffPage) -> _Change:
    pixels = reading.pixel_format(page)
    encoding = full.encoding
    after = _downsampled(full.after[0], full, page)
    units = [(form.dtype, form.bits, form.photometric) for form in (pixels, full.pixels)]
    if units[0] != units[1] or page.samplesperpixel != full.page.samplesperpixel:
        # A thumbnail in other units, such as 8-bit colour for 16-bit grey, moves by the change in its own units.
        encoding = Encoding(pixels.dtype, pixels.bits)
        thumbnail = _channels_last(reading.decode(page, pixels), pixels.axes)
        before = _downsampled(full.before[0], full, page)
        known = np.isfinite(before).all(axis=-1) & np.isfinite(thumbnail).all(axis=-1)
        with_constant = np.column_stack([before[known], np.ones(known.sum())])
        gains = np.linalg.lstsq(with_constant, thumbnail[known].astype(float))[0][:-1]  # between their channels
        after = thumbnail + np.nan_to_num(after - before) @ gains
    after = np.moveaxis(after, -1, pixels.axes.index("S")) if "S" in pixels.axes else after[..., 0]
    return full._replace(page=page, pixels=pixels, encoding=encoding, after=encoding.encode(after)[None])


def _channels_last(samples: Array, axes: str) -> Array:
    return np.moveaxis(samples, axes.index("S"), -1) if "S" in axes else samples[..., None]


def _downsampled(samples: Array, full: _Change, page: TiffPage) -> Array:
    """Return the mean of the pixels that each of a page's pixels covers, leaving out gaps; with channels last."""
    values = _channels_last(full.encoding.decoded(samples), full.pixels.axes)
    counts = np.isfinite(values)
    sums = np.where(counts, values, 0)
    for axis, length in enumerate((page.imagelength, page.imagewidth)):
        starts = np.arange(length) * values.shape[axis] // length
        sums = np.add.reduceat(sums, starts, axis, dtype=np.result_type(values, np.float64))
        counts = np.add.reduceat(counts, starts, axis, dtype=np.int32)
    return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))
