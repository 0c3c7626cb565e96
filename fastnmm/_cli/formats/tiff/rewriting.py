"""A TIFF file with other samples, and everything else as it was. tifffile lays out and compresses the samples.

Pyramid levels and thumbnails are made again from the result.
"""

import collections
import io
import json
import re
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.sax.saxutils import escape

import imagecodecs
import numpy as np
import tifffile
from tifffile import DATATYPE, PHOTOMETRIC, PREDICTOR, TIFF, TiffFile, TiffPage, TiffTag

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats.colours import channels_last
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.formats.tiff import directories, pages
from fastnmm._cli.formats.tiff.directories import Directory, Entry
from fastnmm._cli.formats.tiff.reading import Source
from fastnmm._cli.streaming import WORKERS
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
OF_THE_PLACES = {SUB_PAGES, *SEGMENT_TAGS, *SEGMENT_TAGS.values()}
OF_THE_LAYOUT = {256, 257, 258, 259, 277, 278, 284, 317, 322, 323, 339, 32997, 32998}  # taken from the encoder
OF_THE_OLD_CODEC = {266, 288, 289, 292, 293, 347, *range(512, 522), 50674}  # bit order, free space, fax, JPEG, LERC
OF_THE_OLD_DTYPE = {280, 281, 301, 340, 341}  # the range of the samples, and a table with an entry for each value
OF_THE_OLD_COLOURS = {320, 529, 530, 531, 532}  # a palette, and YCbCr

SHAPE_SLACK = 0.02  # a copy's proportions may be off by this share, and by a pixel, through rounding or padding


class _Change(NamedTuple):
    """New samples for a page. Both arrays have its planes along a first axis."""

    page: TiffPage
    pixels: pages.PixelFormat
    encoding: Encoding  # of the new samples
    before: Array  # at full size, even for a reduced page
    after: Array

    @property
    def is_retyped(self) -> bool:
        return self.encoding.name != self.pixels.encoding.name

    def stored_planes(self) -> Array:
        planes = self.pixels.with_chroma_signs_flipped(self.after)
        return np.ascontiguousarray(planes, planes.dtype.newbyteorder(self.page.parent.byteorder))

    def encode(self, file: BinaryIO) -> Directory:
        """Append a page's new samples, and return its directory."""
        page, pixels, encoding, _, _ = self
        # ImageJ finds the tint of wider samples in the palette's tag, though they are then marked as grey.
        is_wide_tint = self.is_retyped and pixels.photometric == PHOTOMETRIC.PALETTE
        own = {INTERPRETATION: [PHOTOMETRIC.MINISBLACK if is_wide_tint else pixels.photometric]}
        if encoding.bits:  # tifffile sees rows of bytes
            own |= {WIDTH: [page.imagewidth], SAMPLES_PER_PIXEL: [page.samplesperpixel]}
            own[BITS_PER_SAMPLE] = [encoding.bits] * page.samplesperpixel
        dropped = {INTERPRETATION, *OF_THE_LAYOUT, *OF_THE_OLD_CODEC}
        if pixels.photometric != page.photometric:  # YCbCr or a palette has become RGB
            dropped |= OF_THE_OLD_COLOURS | OF_THE_OLD_DTYPE
        if self.is_retyped:
            dropped |= OF_THE_OLD_DTYPE

        first, *undescribed = self.stored_planes()
        samples, options = self._encoder_arguments(first.astype(first.dtype.name, copy=False))
        scratch = io.BytesIO()
        tifffile.imwrite(scratch, samples, **options)
        with TiffFile(scratch, offset=0) as encoded:
            tags = [tag for tag in page.tags if tag.code not in dropped]
            tags += [tag for tag in encoded.pages.first.tags if tag.code in OF_THE_LAYOUT - own.keys()]
            directory = _copy(file, encoded.pages.first, tags)
        file.writelines(plane.data for plane in undescribed)

        entries = [self._reshaped(entry) for entry in directory.entries]
        for code, numbers in own.items():
            field_type = DATATYPE.LONG if code == WIDTH else DATATYPE.SHORT
            entries.append(directories.integers(page.parent.byteorder, code, field_type, numbers))
        return directory._replace(entries=entries)

    def _encoder_arguments(self, plane: Array) -> tuple[Array, dict[str, Any]]:
        """Return what to hand to tifffile, and the options that lay it out and compress it as the old samples were."""
        page = self.page
        axes = self.pixels.axes
        compression = pages.compression_of(page)
        is_writable = compression in pages.WITH_PREDICTOR | pages.WITHOUT_PREDICTOR
        options = {
            "compression": compression if is_writable else "ADOBE_DEFLATE",
            "planarconfig": None if "S" not in axes else "contig" if axes.endswith("S") else "separate",
            "volumetric": "Z" in axes,
            "rowsperstrip": page.rowsperstrip or None,
            "metadata": None,
            "photometric": "minisblack",
            "byteorder": page.parent.byteorder,
            "maxworkers": thread_count(WORKERS.get()),
        }
        if self.encoding.bits:  # tifffile packs narrow integers only if it does not compress them
            if axes.endswith("S"):
                plane = plane.reshape(*plane.shape[:-2], -1)
                options["planarconfig"] = None
            packed = imagecodecs.packints_encode(plane, self.encoding.bits, runlen=plane.shape[-1])
            return np.frombuffer(packed, np.uint8).reshape(*plane.shape[:-1], -1), options

        if page.is_tiled and not page.tilelength % TILE_STEP and not page.tilewidth % TILE_STEP:
            options["tile"] = page.tile
        has_predictor = page.predictor != PREDICTOR.NONE and compression in pages.WITH_PREDICTOR
        options["predictor"] = has_predictor and (
            plane.itemsize < 8 or plane.dtype.kind == "f"
        )  # tifffile picks its kind
        return plane, options

    def _reshaped(self, entry: Entry) -> Entry:
        """Return an entry for the page. tifffile's own description gains an axis when a palette becomes colours."""
        page = self.page
        is_shape = entry.code == DESCRIPTION and entry.value.startswith(b'{"') and page.is_shaped
        if not is_shape or self.pixels.shape == page.shape:
            return entry
        fields = json.loads(entry.value.rstrip(b"\0"))
        leading = len(fields["shape"]) - len(page.shape)
        fields["shape"] = [*fields["shape"][:leading], *self.pixels.shape]
        if "axes" in fields:
            fields["axes"] = fields["axes"][:leading] + self.pixels.axes
        return entry._replace(value=json.dumps(fields).encode() + b"\0")

    def is_shown_by(self, page: TiffPage) -> bool:
        """Return whether a reduced page has the proportions of this one."""
        across = page.imagewidth / self.page.imagewidth
        down = page.imagelength / self.page.imagelength
        a_pixel = 1 / self.page.imagewidth + 1 / self.page.imagelength
        return bool(max(across, down) <= 1 and abs(across - down) <= a_pixel + SHAPE_SLACK * across)

    def reduced(self, page: TiffPage) -> "_Change":
        pixels = pages.pixel_format(page)
        encoding = self.encoding
        after = self._downsampled(self.after[0], page)
        units = [(form.encoding.name, form.photometric) for form in (pixels, self.pixels)]
        if units[0] != units[1] or page.samplesperpixel != self.page.samplesperpixel:
            # A thumbnail in other units, such as 8-bit colour for 16-bit grey, moves by the change in its own units.
            encoding = Encoding(pixels.encoding.dtype, pixels.encoding.bits)
            thumbnail = channels_last(pages.decode(page, pixels), pixels.band_axis)
            before = self._downsampled(self.before[0], page)
            known = np.isfinite(before).all(axis=-1) & np.isfinite(thumbnail).all(axis=-1)
            with_constant = np.column_stack([before[known], np.ones(known.sum())])
            gains = np.linalg.lstsq(with_constant, thumbnail[known].astype(float))[0][:-1]  # between their channels
            after = thumbnail + np.nan_to_num(after - before) @ gains
        after = after[..., 0] if pixels.band_axis is None else np.moveaxis(after, -1, pixels.band_axis)
        return self._replace(page=page, pixels=pixels, encoding=encoding, after=encoding.encode(after)[None])

    def _downsampled(self, samples: Array, page: TiffPage) -> Array:
        """Return the mean of the pixels that each of a page's pixels covers, leaving out gaps; with channels last."""
        values = channels_last(self.encoding.decoded(samples), self.pixels.band_axis)
        counts = np.isfinite(values)
        sums = np.where(counts, values, 0)
        for axis, length in enumerate((page.imagelength, page.imagewidth)):
            starts = np.arange(length) * values.shape[axis] // length
            sums = np.add.reduceat(sums, starts, axis, dtype=np.result_type(values, np.float64))
            counts = np.add.reduceat(counts, starts, axis, dtype=np.int32)
        return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))


def check(source: Source, recording: Recording, wanted: Encoding | None) -> None:
    """Refuse a dtype in which a file could not keep its metadata."""
    encoding = recording.encoding.retyped(wanted)
    space = recording.appearance and recording.appearance.space
    is_retyped = encoding is not recording.encoding
    if is_retyped and space in ("LAB", "YCbCr"):
        raise Unsupported(f"a TIFF in {space} must keep its dtype; write .npy or Zarr for {encoding.name}")
    if is_retyped and source.file.is_ome and encoding.dtype.name not in OME_TYPES:
        raise Unsupported(f"OME-TIFF cannot hold {encoding.name}; --dtype must be in {', '.join(OME_TYPES)}")
    maker = next((name for flag, name in FIXED_IN_PLACE.items() if getattr(source.file, f"is_{flag}")), None)
    planes = [(page, stack.pixels) for stack in source.stacks for page in stack.pages if page]
    if maker and not all(_fits_in_place(page, pixels, wanted or pixels.encoding) for page, pixels in planes):
        raise Unsupported(
            f"a {maker} file keeps its metadata only if it is uncompressed and keeps its dtype; write .npy or Zarr"
        )


def _fits_in_place(page: TiffPage, pixels: pages.PixelFormat, encoding: Encoding) -> bool:
    """Return whether the new samples can be written over the old ones, byte for byte."""
    return bool(page.is_final and page.dataoffsets[0] and page.shape == pixels.shape and page.dtype == encoding.dtype)


def rewrite(path: Path, source: Source, recordings: Sequence[Recording]) -> None:
    changes = {}
    for recording, stack, samples in zip(recordings, source.stacks, source.samples, strict=True):
        for (page, before), (_, values) in zip(stack.split(samples), stack.split(recording.values), strict=True):
            if np.isnan(values).any():  # what lies under a mask stays as it was
                values = np.where(np.isnan(values), recording.encoding.decoded(before), values)
            after = recording.encoding.encode_whole(values)
            changes[page.offset] = _Change(page, stack.pixels, recording.encoding, before, after)

    with source.file.filehandle as old:
        old.open()
        changes |= {change.page.offset: change for change in _reduced_copies(source, changes)}
        if all(_fits_in_place(change.page, change.pixels, change.encoding) for change in changes.values()):
            _overwrite(path, source, changes.values())
        else:
            _rebuild(path, source, changes)
        if source.file.is_ome:
            _update_ome(path, source.file, changes.values())


def _overwrite(path: Path, source: Source, changes: Collection[_Change]) -> None:
    """Copy a file, and replace its samples. Nothing moves, so even offsets inside a maker's private tags stay right."""
    shutil.copyfile(source.file.filehandle.path, path)
    with path.open("r+b") as file:
        for change in changes:
            file.seek(change.page.dataoffsets[0])
            file.write(change.stored_planes().data)


def _rebuild(path: Path, source: Source, changes: dict[int, _Change]) -> None:
    """Write the samples of all pages, with nothing between them as ImageJ needs, and then their directories."""
    with path.open("wb") as file:
        file.write(bytes(directories.HEADER_SIZE))
        copies: dict[int, Directory] = {}
        # tifffile takes the pages of an uncompressed series to be adjacent, so the levels within them come after.
        for offset in sorted(source.pages, key=source.parents.__contains__):
            page = source.pages[offset]
            copies[offset] = changes[offset].encode(file) if offset in changes else _copy(file, page, page.tags)
        for offset, parent in source.parents.items():
            copies[parent].links.setdefault(SUB_PAGES, []).append(copies.pop(offset))

        # Exif and the new offsets are allowed for by counting the tags twice.
        tag_bytes = sum(2 * tag.valuebytecount for page in source.pages.values() for tag in page.tags)
        is_large = file.tell() + tag_bytes + DIRECTORY_SIZE * len(source.pages) >= CLASSIC_LIMIT
        big = TIFF.BIG_LE if source.file.byteorder == "<" else TIFF.BIG_BE
        directories.write(file, big if is_large else source.file.tiff, list(copies.values()))


def _copy(file: BinaryIO, page: TiffPage, tags: Iterable[TiffTag]) -> Directory:
    """Append a page's segments as they are, and return a directory that has their places and some other tags."""
    offsets = []
    for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
        offsets.append(file.tell() if size else 0)  # 0 is an absent tile
        page.parent.filehandle.seek(offset)
        file.write(page.parent.filehandle.read(size))
    directory = directories.copy_of(tag for tag in tags if tag.code not in OF_THE_PLACES)
    if code := next((code for code in SEGMENT_TAGS if code in page.tags), None):
        directory.places.update({code: offsets, SEGMENT_TAGS[code]: page.databytecounts})
    return directory


def _update_ome(path: Path, old_file: TiffFile, changes: Collection[_Change]) -> None:
    """Give OME-XML the new type of each image, and the new file's name, lest a reader fetch planes from the old."""
    new_types = {OME_TYPES.get(each.pixels.encoding.dtype.name): each.encoding for each in changes if each.is_retyped}

    def with_new_type(element: re.Match[bytes]) -> bytes:
        old = re.search(rb"""(\sType=["'])([\w-]+)""", element[0])
        encoding = old and new_types.get(b"uint8" if old[2] == b"bit" else old[2].lower())
        if not old or not encoding:
            return element[0]
        text = element[0].replace(old[0], old[1] + OME_TYPES[encoding.dtype.name])
        return re.sub(rb"""(\sSignificantBits=["'])\d+""", rb"\g<1>%d" % encoding.depth, text)

    description = directories.entry_of(old_file.pages.first.tags[DESCRIPTION]).value
    before, after = (escape(name, {'"': "&quot;"}).encode(errors="replace") for name in (old_file.filename, path.name))
    renamed = description.replace(b'FileName="%s"' % before, b'FileName="%s"' % after)
    if (updated := OME_PIXELS.sub(with_new_type, renamed)) != description:
        tifffile.tiffcomment(path, updated)


def _reduced_copies(source: Source, changes: dict[int, _Change]) -> Iterator[_Change]:
    """Yield the change to each reduced page that is a copy of a changed one."""
    for page, full in _with_full_pages(source, changes):
        is_the_same = not full.is_retyped and np.array_equal(full.before, full.after, equal_nan=True)
        if is_the_same or not full.is_shown_by(page) or "Z" in page.axes + full.pixels.axes:
            continue
        try:
            yield full.reduced(page)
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
