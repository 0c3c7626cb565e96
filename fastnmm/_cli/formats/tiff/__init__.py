"""TIFF files, with those of ImageJ, OME and GDAL.

A file that is written again has other samples, and all else as it was. Pyramid levels and thumbnails are made again.
"""

import collections
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import tifffile

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import Format, pictures
from fastnmm._cli.formats.recording import Appearance, Encoding, Recording
from fastnmm._cli.formats.tiff import directories, pages
from fastnmm._cli.formats.tiff.pages import Change
from fastnmm._cli.formats.tiff.reading import OpenTiff

CLASSIC_LIMIT = 1 << 32  # bytes that a file can have without being a BigTIFF
DIRECTORY_SIZE = 1024  # bytes; more than a page's table takes
# Makers whose metadata holds offsets into the file, which we cannot follow if the samples move; by tifffile's flags.
FIXED_IN_PLACE = {"lsm": "Zeiss LSM", "stk": "MetaMorph STK", "ndpi": "Hamamatsu NDPI", "sis": "Olympus SIS"}
OME_TYPES = {name: name.encode() for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")}
OME_TYPES |= {"float32": b"float", "float64": b"double", "complex64": b"complex", "complex128": b"double-complex"}
OME_PIXELS = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")


class Tiff(Format):
    name = "TIFF"
    source: OpenTiff | None = None

    def read(self, path: Path) -> list[Recording]:
        self.source = OpenTiff(path)
        return self.source.recordings

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        if wanted and wanted.bits:
            raise Unsupported(f"TIFF cannot hold {wanted.name}; choose another --dtype")
        if not self.source:
            recording.page_count(self.name)
            recording = recording.unpacked().retyped(wanted)
            return recording.retyped(Encoding.named("uint8")) if recording.encoding.dtype.kind == "b" else recording

        # Refuse a dtype in which the file could not keep its metadata.
        file = self.source.file
        encoding = recording.encoding.retyped(wanted)
        space = recording.appearance and recording.appearance.space
        if encoding is not recording.encoding and space in ("LAB", "YCbCr"):
            raise Unsupported(f"a TIFF in {space} must keep its dtype; write .npy or Zarr for {encoding.name}")
        if encoding is not recording.encoding and file.is_ome and encoding.dtype.name not in OME_TYPES:
            raise Unsupported(f"OME-TIFF cannot hold {encoding.name}; --dtype must be in {', '.join(OME_TYPES)}")
        maker = next((name for flag, name in FIXED_IN_PLACE.items() if getattr(file, f"is_{flag}")), None)
        planes = [(page, stack.pixels) for stack in self.source.stacks for page in stack.pages if page]
        if maker and not all(pixels.fits_in_place(page, wanted or pixels.encoding) for page, pixels in planes):
            condition = "only if it is uncompressed and keeps its dtype"
            raise Unsupported(f"a {maker} file keeps its metadata {condition}; write .npy or Zarr")
        return recording._replace(encoding=encoding)

    def write(self, path: Path, recording: Recording, *others: Recording) -> None:
        if self.source:
            _rewrite(path, self.source, [recording, *others])
            return
        shape = list(recording.values.shape)
        channel_axis = recording.channel_axis
        if channel_axis is not None:
            shape.append(shape.pop(channel_axis))
        appearance = recording.appearance or Appearance()
        is_rgb = recording.channels - len(recording.alpha) == 3
        orientation = pictures.exif_tags(appearance.exif).get(pages.ORIENTATION)
        out = tifffile.memmap(
            path,
            shape=shape,
            dtype=recording.encoding.dtype.name,
            photometric="separated" if appearance.space == "CMYK" else "rgb" if is_rgb else "minisblack",
            planarconfig="contig" if recording.channels > 1 else None,
            extrasamples=["unassalpha"] * len(recording.alpha) or None,
            iccprofile=appearance.profile,
            resolution=appearance.dpi,
            extratags=[(pages.ORIENTATION, "H", 1, orientation, True)] if orientation in pages.TURNED else None,
        )
        streaming.reserve(path)
        in_input_order = out if channel_axis is None else np.moveaxis(out, -1, channel_axis)
        streaming.store(recording.values, recording.encoding.encode, in_input_order)


def _rewrite(path: Path, source: OpenTiff, recordings: Sequence[Recording]) -> None:
    changes = {}
    for recording, stack, samples in zip(recordings, source.stacks, source.samples, strict=True):
        for (page, before), (_, values) in zip(stack.split(samples), stack.split(recording.values), strict=True):
            if np.isnan(values).any():  # what lies under a mask stays as it was
                values = np.where(np.isnan(values), recording.encoding.decoded(before), values)
            after = recording.encoding.encode_whole(values)
            changes[page.offset] = Change(page, stack.pixels, recording.encoding, before, after)

    with source.file.filehandle as old:
        old.open()
        changes |= {change.page.offset: change for change in _reduced_copies(source, changes)}
        if all(change.pixels.fits_in_place(change.page, change.encoding) for change in changes.values()):
            # Nothing moves, so even offsets inside a maker's private tags stay right.
            shutil.copyfile(source.path, path)
            with path.open("r+b") as file:
                for change in changes.values():
                    file.seek(change.page.dataoffsets[0])
                    file.write(change.stored_planes().data)
        else:
            _rebuild(path, source, changes)
        if source.file.is_ome:
            _update_ome(path, source.file, changes.values())


def _rebuild(path: Path, source: OpenTiff, changes: dict[int, Change]) -> None:
    """Write the samples of all pages, with nothing between them as ImageJ needs, and then their directories."""
    with path.open("wb") as file:
        file.write(bytes(directories.HEADER_SIZE))
        copies: dict[int, directories.Directory] = {}
        # tifffile takes the pages of an uncompressed series to be adjacent, so the levels within them come after.
        for offset in sorted(source.pages, key=source.parents.__contains__):
            page = source.pages[offset]
            copies[offset] = changes[offset].encode(file) if offset in changes else pages.copy(file, page, page.tags)
        for offset, parent in source.parents.items():
            copies[parent].links.setdefault(pages.SUB_PAGES, []).append(copies.pop(offset))

        # Exif and the new offsets are allowed for by counting the tags twice.
        tag_bytes = sum(2 * tag.valuebytecount for page in source.pages.values() for tag in page.tags)
        is_large = file.tell() + tag_bytes + DIRECTORY_SIZE * len(source.pages) >= CLASSIC_LIMIT
        big = tifffile.TIFF.BIG_LE if source.file.byteorder == "<" else tifffile.TIFF.BIG_BE
        directories.write(file, big if is_large else source.file.tiff, list(copies.values()))


def _update_ome(path: Path, old_file: tifffile.TiffFile, changes: Collection[Change]) -> None:
    """Give OME-XML the new type of each image, and the new file's name, lest a reader fetch planes from the old."""
    new_types = {OME_TYPES.get(each.pixels.encoding.dtype.name): each.encoding for each in changes if each.is_retyped}

    def with_new_type(element: re.Match[bytes]) -> bytes:
        old = re.search(rb"""(\sType=["'])([\w-]+)""", element[0])
        encoding = old and new_types.get(b"uint8" if old[2] == b"bit" else old[2].lower())
        if not old or not encoding:
            return element[0]
        text = element[0].replace(old[0], old[1] + OME_TYPES[encoding.dtype.name])
        return re.sub(rb"""(\sSignificantBits=["'])\d+""", rb"\g<1>%d" % encoding.depth, text)

    description = directories.entry_of(old_file.pages.first.tags[pages.DESCRIPTION]).value
    before, after = (escape(name, {'"': "&quot;"}).encode(errors="replace") for name in (old_file.filename, path.name))
    renamed = description.replace(b'FileName="%s"' % before, b'FileName="%s"' % after)
    if (updated := OME_PIXELS.sub(with_new_type, renamed)) != description:
        tifffile.tiffcomment(path, updated)


def _reduced_copies(source: OpenTiff, changes: dict[int, Change]) -> Iterator[Change]:
    """Yield the change to each reduced page, from that to the page that it shows: as recorded, or else by order."""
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
            full = changes.get(source.reduced[page.offset] or 0, by_order)
            is_changed = full.is_retyped or not np.array_equal(full.before, full.after, equal_nan=True)
            try:
                if is_changed and full.is_shown_by(page) and "Z" not in page.axes + full.pixels.axes:
                    yield full.reduced(page)
            except (ValueError, RuntimeError) as error:  # an exotic or damaged thumbnail is no reason to refuse
                warnings.warn(f"a reduced copy of the picture is left as it was: {error}", stacklevel=1)
