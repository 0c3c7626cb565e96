"""Reading a TIFF file: which pages make which arrays, and what the samples of each page mean."""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import imagecodecs
import numpy as np
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    PREDICTOR,
    SAMPLEFORMAT,
    TIFF,
    TiffFile,
    TiffPage,
    TiffPageSeries,
)

from fastnmm._cli.errors import Unsupported, check_read_whole, decoding, heeding_log
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.recording import Appearance, ColourSpace, Encoding, Recording
from fastnmm._cli.formats.tiff import directories
from fastnmm._cli.streaming import Shape
from fastnmm._types import Array, Mask

GUESSED_SERIES = "generic", "uniform"  # tifffile groups these by their compression, out of order, so we do our own
OTHER_PHOTOGRAPHS = "label", "macro"  # of a slide; they are marked as reduced, but show something else
# In tifffile's log. Editors often leave the pointers to Exif and GPS dangling, and the picture is none the worse.
DAMAGE = (
    r"corrupt|failed to|missing (data|ByteCounts)|invalid (page )?offset|expected \d+ segments"
    r"|TiffTag (?!34665|34853|40965)\d+ @\d+> invalid value offset"
)
HANDLED = "parsing GDAL_NODATA|Missing data are zeroed|coercing invalid ASCII"  # we make gaps, and copy text as bytes

SPACES = {
    PHOTOMETRIC.MINISWHITE: ColourSpace.INVERTED,
    PHOTOMETRIC.MINISBLACK: ColourSpace.LIGHT,
    PHOTOMETRIC.RGB: ColourSpace.LIGHT,
    PHOTOMETRIC.PALETTE: ColourSpace.LIGHT,
    PHOTOMETRIC.SEPARATED: ColourSpace.CMYK,
    PHOTOMETRIC.YCBCR: ColourSpace.YCBCR,
    PHOTOMETRIC.CIELAB: ColourSpace.LAB,
    PHOTOMETRIC.ICCLAB: ColourSpace.LAB,
}
# The compressions that we read, by tifffile's names. Those of the first two sets are also written.
WITHOUT_PREDICTOR = {"NONE", "PACKBITS"}
WITH_PREDICTOR = {"LZW", "ADOBE_DEFLATE", "DEFLATE", "LZMA", "ZSTD"}
JPEG = {"JPEG", "OJPEG", "ALT_JPEG", "JPEG_LOSSY"}
JPEG_2000 = {"JPEG2000", "JPEG_2000_LOSSY", "APERIO_JP2000_YCBC", "APERIO_JP2000_RGB"}
OTHER_CODECS = {"CCITTRLE", "CCITTFAX3", "CCITTFAX4", "LERC", "PNG", "WEBP", "JPEGXL", "JPEGXR", "JPEGXR_NDPI"}
COMPRESSIONS = WITHOUT_PREDICTOR | WITH_PREDICTOR | JPEG | JPEG_2000 | OTHER_CODECS
UNITS_IN_AN_INCH = {2: 1, 3: 2.54, 4: 25.4, 5: 25_400}  # by ResolutionUnit: inch, centimetre, millimetre, micrometre


class PixelFormat(NamedTuple):
    """The form in which we hand over a page's samples. Pages that agree in it can make one array."""

    shape: Shape
    axes: str
    dtype: np.dtype
    bits: int | None
    photometric: int
    extra_samples: tuple[int, ...]
    # What GDAL's tags say of the numbers: the mark of a gap, and a scale and an offset for each band.
    no_data: str | None = None
    scales: tuple[float, ...] = (1.0,)
    offsets: tuple[float, ...] = (0.0,)


class Source(NamedTuple):
    """An open file. A page is known by the offset of its directory."""

    file: TiffFile
    pages: dict[int, TiffPage]  # all of them, in order
    parents: dict[int, int]  # of the pages that lie within another, as its SubIFDs
    reduced: dict[int, int | None]  # pyramid levels and thumbnails, with the page that each shows if that is recorded


class PageStack(NamedTuple):
    """Pages that make one array."""

    shape: Shape
    axes: str
    pixels: PixelFormat
    # In the array's order. None is a plane that was never recorded. ImageJ and others describe only the first of
    # many planes, and the rest follow it in the file: then a page stands for all of them.
    pages: list[TiffPage | None]

    def split(self, samples: Array) -> Iterator[tuple[TiffPage, Array]]:
        """Yield each page, with its planes of the array along a first axis."""
        planes = samples.reshape(len(self.pages), -1, *self.pixels.shape)
        return ((page, part) for page, part in zip(self.pages, planes, strict=True) if page is not None)


class Original(NamedTuple):
    source: Source
    stack: PageStack
    samples: Array  # as they were read


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with contextlib.ExitStack() as opened:
        with decoding(path, "TIFF"), heeding_log("tifffile", fatal=DAMAGE, harmless=HANDLED):
            file = opened.enter_context(TiffFile(path, _multifile=False))  # each file of an OME set goes by itself
            source = _source(path, file)
            stacks = _stacks(path, source)
            check_read_whole(path, sum(math.prod(stack.shape) for stack in stacks))
            recordings = [_recording(source, stack) for stack in stacks]
            _refuse_gaps_in_side_file(path, recordings[0])
        yield recordings


def _refuse_gaps_in_side_file(path: Path, recording: Recording) -> None:
    """Refuse a picture whose gaps only GDAL's side files mark, since they would be denoised as data."""
    mask, notes = (path.with_name(path.name + ending) for ending in (".msk", ".aux.xml"))
    has_no_data = notes.is_file() and b"<NoDataValue" in notes.read_bytes() and not recording.encoding.missing
    if mask.is_file() or has_no_data:
        raise Unsupported(
            f"{path} has its gaps in {(notes if has_no_data else mask).name}, which we do not read; put them in the "
            "TIFF itself, with gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES"
        )


def _source(path: Path, file: TiffFile) -> Source:
    """Return a file's pages, and which of them are smaller copies of others."""
    if not file.pages:
        raise ValueError("it has no pages")
    if file.is_lsm and file.filehandle.size >= 1 << 32:
        raise Unsupported(f"{path} is a Zeiss LSM file of over 4 GB, whose offsets wrap round; export it as OME-TIFF")
    source = Source(file, {}, {}, {})
    seen: set[int] = set()
    for page in list(directories.pages_from(file, [file.pages.first.offset], seen)):
        source.pages[page.offset] = page
        for within in directories.pages_from(file, page.subifds or (), seen):
            if within.subifds:
                raise Unsupported(f"{path} has SubIFDs within SubIFDs; save it as a plain TIFF")
            source.pages[within.offset] = within
            source.parents[within.offset] = page.offset
            if within.is_reduced or (file.is_ome and within.size < page.size):
                source.reduced[within.offset] = page.offset
    check_read_whole(path, sum(page.size for page in source.pages.values()))
    if max(map(_end_of, source.pages.values())) > file.filehandle.size:
        raise ValueError("its pixels run past its end")

    for series in _described_series(file):
        for level in series.levels[1:]:
            if not level.keyframe.is_subifd and len(level) == len(series):
                source.reduced.update(zip(_offsets(level), _offsets(series), strict=True))
    thumbnails = _pages_named(file, "thumbnail")
    for offset, page in source.pages.items():
        if page.is_reduced or offset in thumbnails:
            source.reduced.setdefault(offset)
    return source


def _end_of(page: TiffPage) -> int:
    """Return the offset just past a page's samples."""
    if page.is_contiguous and page.dataoffsets[0]:  # some programs overstate the size of uncompressed samples
        return int(page.dataoffsets[0] + page.nbytes)
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0))


def _described_series(file: TiffFile) -> list[TiffPageSeries]:
    """Return the series that a file's metadata describes."""
    return [series for series in file.series if series.kind not in GUESSED_SERIES and not series.keyframe.is_subifd]


def _offsets(series: TiffPageSeries) -> list[int]:
    """Return the offsets of a series' pages, with 0 for a plane that was never recorded."""
    return [0 if page is None else page.offset for page in series]


def _pages_named(file: TiffFile, *names: str) -> set[int]:
    return {offset for series in _described_series(file) if series.name.lower() in names for offset in _offsets(series)}


def _is_mask(page: TiffPage) -> bool:
    return bool(page.is_mask or page.photometric == PHOTOMETRIC.MASK)


def _stacks(path: Path, source: Source) -> list[PageStack]:
    """Return the arrays to work on, and take the pages that are left as they are out of `source.reduced`."""
    photographs = _pages_named(source.file, *OTHER_PHOTOGRAPHS)
    pictures = {
        offset: page
        for offset, page in source.pages.items()
        if page.shape and page.size and not _is_mask(page) and offset not in photographs
    }
    if not pictures:
        raise Unsupported(f"{path} holds no picture")
    # A level that was saved by itself is the picture.
    unclaimed = {offset: page for offset, page in pictures.items() if offset not in source.reduced} or dict(pictures)
    for offset in source.reduced.keys() - (pictures.keys() - unclaimed.keys()):
        del source.reduced[offset]

    stacks = [stack for series in _described_series(source.file) if (stack := _claim(series, unclaimed))]
    for page in unclaimed.values():
        pixels = pixel_format(page)
        stacks.append(PageStack(pixels.shape, pixels.axes, pixels, [page]))
    return list(_joined(stacks))


def _claim(series: TiffPageSeries, unclaimed: dict[int, TiffPage]) -> PageStack | None:
    """Take the pages of a series out of `unclaimed`, and return their stack, if they are all there and alike."""
    offsets = _offsets(series)
    recorded = set(offsets) - {0}
    if not unclaimed.keys() >= recorded:
        return None
    formats = {pixel_format(unclaimed[offset]) for offset in recorded}
    if len(formats) != 1:
        return None
    (pixels,) = formats
    members = [unclaimed.get(offset) for offset in offsets]
    for offset in recorded:
        del unclaimed[offset]

    leading = len(series.shape) - len(series.keyframe.axes)
    if pixels.shape != series.keyframe.shape:  # a palette has become colours
        return PageStack(series.shape[:leading] + pixels.shape, series.axes[:leading] + pixels.axes, pixels, members)
    has_picture_axes = {"Y", "X"} <= set(series.axes) or leading < 0  # tifffile lets its users call them anything
    axes = series.axes if has_picture_axes else series.axes[:leading] + pixels.axes
    return PageStack(series.shape, axes, pixels, members)


def _joined(stacks: list[PageStack]) -> Iterator[PageStack]:
    """Yield the stacks, with those that are alike joined along a new first axis."""
    groups: dict[object, list[PageStack]] = {}
    for stack in stacks:
        groups.setdefault((stack.shape, stack.axes, stack.pixels, len(stack.pages)), []).append(stack)
    for first, *others in groups.values():
        members = [page for stack in (first, *others) for page in stack.pages]
        yield PageStack((1 + len(others), *first.shape), "I" + first.axes, first.pixels, members) if others else first


def _unmarked_gaps(source: Source, stack: PageStack) -> Mask | None:
    """Return which samples lie under a mask, or in a plane that was never recorded; None if none do."""
    pixels = stack.pixels
    size = tuple(length for length, axis in zip(pixels.shape, pixels.axes, strict=True) if axis != "S")
    masks = [page for page in source.pages.values() if _is_mask(page) and page.shape == size]
    if len(masks) == len(stack.pages):
        gaps = np.array([mask.asarray() == 0 for mask in masks])
    else:
        gaps = np.array([page is None for page in stack.pages]).reshape(-1, *(1 for _ in size))
    if not gaps.any():
        return None
    if "S" in pixels.axes:
        gaps = np.expand_dims(gaps, 1 + pixels.axes.index("S"))
    return np.broadcast_to(gaps, (len(gaps), *pixels.shape)).reshape(stack.shape)


def _recording(source: Source, stack: PageStack) -> Recording:
    samples = np.zeros(stack.shape, stack.pixels.dtype)
    for page, planes in stack.split(samples):
        if len(planes) == 1:
            planes[0] = decode(page, stack.pixels)
        elif page.is_final and page.shape == stack.pixels.shape:
            source.file.filehandle.seek(page.dataoffsets[0])
            source.file.filehandle.read_array(source.file.byteorder + planes.dtype.char, planes.size, out=planes)
        else:
            raise ValueError("it has fewer pages than its description gives")

    encoding = _encoding_of(stack.pixels)
    values = encoding.decoded(samples)
    if (gaps := _unmarked_gaps(source, stack)) is not None:
        encoding = dataclasses.replace(encoding, missing=encoding.missing or (math.nan,))
        values = np.where(gaps, np.nan, values.astype(encoding.float_dtype))

    first = next(page for page in stack.pages if page is not None)
    channel_axis = next((stack.axes.index(letter) for letter in "SC" if letter in stack.axes), None)
    return Recording(
        values,
        encoding,
        axis_names=tuple(stack.axes),
        axes=tuple(axis for axis, letter in enumerate(stack.axes) if letter in "YX") or None,
        channel_axis=channel_axis,
        alpha=_alpha_channels(stack.pixels) if channel_axis is not None else (),
        appearance=_appearance_of(first, stack.pixels),
        original=Original(source, stack, samples),
    )


def compression_of(page: TiffPage) -> str:
    return _value_name(COMPRESSION, page.compression)


def _value_name(kind: type[enum.IntEnum], value: int) -> str:
    """Return tifffile's name for the value of a tag, or else the number."""
    try:
        return kind(value).name
    except ValueError:
        return str(value)


def _has_true_palette(page: TiffPage) -> bool:
    """Return whether a page's samples are indices. In microscopy a palette only tints a measured intensity."""
    return bool(page.photometric == PHOTOMETRIC.PALETTE and not (page.parent.is_imagej or page.parent.is_ome))


def pixel_format(page: TiffPage) -> PixelFormat:
    """Return the form of a page's samples, or refuse a page that might be misread."""
    if variant := _unknown_variant(page):
        raise _refusal(page, variant)
    extra_samples = tuple(map(int, page.extrasamples))
    if _has_true_palette(page):
        shape = (page.imagelength, page.imagewidth, page.samplesperpixel + 2)
        return PixelFormat(shape, "YXS", np.dtype(np.uint8), None, PHOTOMETRIC.RGB, extra_samples)

    is_given = page.photometric or "PhotometricInterpretation" in page.tags
    photometric = page.photometric if is_given else PHOTOMETRIC.MINISBLACK
    if photometric == PHOTOMETRIC.YCBCR and _is_decoded_to_rgb(page):
        photometric = PHOTOMETRIC.RGB
    dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
    bits = page.bitspersample if dtype.kind in "iu" and page.bitspersample < 8 * dtype.itemsize else None
    return PixelFormat(page.shape, page.axes, dtype, bits, photometric, extra_samples, *_gdal_fields(page))


def _is_decoded_to_rgb(page: TiffPage) -> bool:
    """Return whether a page's decoder converts YCbCr."""
    return compression_of(page) in {*JPEG, "APERIO_JP2000_YCBC"} and page.axes.endswith("S") and not page.extrasamples


def _unknown_variant(page: TiffPage) -> str | None:
    """Describe any feature of a page that tifffile may read differently from GDAL and libtiff, or return None."""
    compression = compression_of(page)
    bits = page.bitspersample
    samples = f"{bits}-bit {_value_name(SAMPLEFORMAT, page.sampleformat)} samples"
    if page.photometric not in SPACES:
        return f"the photometric interpretation {_value_name(PHOTOMETRIC, page.photometric)}"
    if compression not in COMPRESSIONS or page.compression not in TIFF.DECOMPRESSORS:
        return f"the compression {compression}"
    # Writers differ on the byte order of 24-bit integers, and of pixels with fields of several widths.
    if page.dtype is None or isinstance(bits, tuple) or (bits == 24 and page.dtype.kind != "f"):
        return samples
    takes_predictor = compression in WITH_PREDICTOR and page.dtype.kind != "c" and bits == 8 * page.dtype.itemsize
    if page.predictor != PREDICTOR.NONE and not takes_predictor and page.compression not in TIFF.IMAGE_COMPRESSIONS:
        return f"a predictor on {samples}, with the compression {compression}"
    if page.is_subsampled and not _is_decoded_to_rgb(page):
        return "subsampled YCbCr that is not interleaved JPEG"
    if compression == "OJPEG" and "JPEGInterchangeFormat" not in page.tags and not page.is_jfif:
        return "old-style JPEG with its tables in tags"
    if compression in JPEG and page.samplesperpixel == 3:
        is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        if page.axes.endswith("S") and not is_colour:  # libjpeg would take them for YCbCr
            return f"three interleaved {_value_name(PHOTOMETRIC, page.photometric)} bands in JPEG"
        if not page.axes.endswith("S") and page.photometric == PHOTOMETRIC.RGB and not page.is_jfif:
            return "separate planes of RGB in JPEG"
    if _has_true_palette(page) and ("GDAL_NODATA" in page.tags or page.imagedepth > 1):
        return "a palette of classes (it has a no-data value, or a depth)"
    if page.dtype.kind == "c" and not math.isnan(float(page.tags.valueof("GDAL_NODATA", "nan"))):
        return "complex samples with a no-data value"
    return None


def _refusal(page: TiffPage, variant: str) -> Unsupported:
    return Unsupported(
        f"{page.parent.filename} has {variant}, which we cannot read rightly; "
        "save it as a plain TIFF, for example with gdal_translate or tiffcp"
    )


def decode(page: TiffPage, pixels: PixelFormat) -> Array:
    """Return a page's samples, in the form that `pixel_format` gave."""
    if compression_of(page) == "LERC":
        segments = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
        masks = (imagecodecs.lerc_decode(segment, masks=True)[1] for segment, _ in segments if segment)
        if not all(mask is None or mask.all() for mask in masks):  # tifffile would put zeros in the gaps
            raise _refusal(page, "LERC compression with a mask of gaps")
    # Absent tiles are gaps. tifffile would fill them with zeros if the mark is not written as exactly this dtype.
    page.nodata = next(iter(_encoding_of(pixels).missing), 0)
    stored: Array = page.asarray() if any(page.dataoffsets) else np.full(page.shape, page.nodata, page.dtype)

    if _has_true_palette(page):
        planes = np.moveaxis(stored, page.axes.index("S"), 0) if "S" in page.axes else stored[None]
        highest = (1 << page.bitspersample) - 1
        extras = [np.rint(plane * (255 / highest)).astype(np.uint8) for plane in planes[1:]]
        return np.dstack([_palette(page)[planes[0].astype(np.intp)], *extras])
    return with_chroma_signs_flipped(stored.astype(pixels.dtype, copy=False), pixels)


def with_chroma_signs_flipped(samples: Array, pixels: PixelFormat) -> Array:
    """Return CIELab with the top bits of a and b flipped. They are signed, in an unsigned type, and jump at 0."""
    if pixels.photometric != PHOTOMETRIC.CIELAB or "S" not in pixels.axes or samples.dtype.kind != "u":
        return samples
    flipped = samples.copy()
    np.moveaxis(flipped, pixels.axes.index("S") - len(pixels.axes), 0)[1:3] ^= 1 << (8 * samples.itemsize - 1)
    return flipped


def _palette(page: TiffPage) -> Array:
    """Return an 8-bit colour for each index. Some programs store 8 bits where there should be 16."""
    colours: Array = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _alpha_channels(pixels: PixelFormat) -> tuple[int, ...]:
    count = pixels.shape[pixels.axes.index("S")] if "S" in pixels.axes else 1
    if pixels.photometric == PHOTOMETRIC.RGB and count == 4 and not pixels.extra_samples:  # as old programs write it
        return (3,)
    first_extra = count - len(pixels.extra_samples)
    return tuple(first_extra + at for at, meaning in enumerate(pixels.extra_samples) if meaning and first_extra > 0)


def _appearance_of(page: TiffPage, pixels: PixelFormat) -> Appearance:
    exif = pictures.exif_tags(None)
    if page.tags.valueof("Orientation") in pictures.TURNED:
        exif[pictures.ORIENTATION_TAG] = int(page.tags.valueof("Orientation"))
    resolution = _ratios(page, "XResolution") + _ratios(page, "YResolution")
    dpi = [dots * UNITS_IN_AN_INCH.get(page.resolutionunit, 0) for dots in resolution]
    is_tinted = pixels.photometric == PHOTOMETRIC.PALETTE and pixels.dtype.kind == "u"
    return Appearance(
        space=SPACES[pixels.photometric],
        premultiplied=EXTRASAMPLE.ASSOCALPHA in pixels.extra_samples and bool(_alpha_channels(pixels)),
        tint=_palette(page) if is_tinted else None,
        luma=_ratios(page, "YCbCrCoefficients") or Appearance.luma,
        black_and_white=_ratios(page, "ReferenceBlackWhite") or Appearance.black_and_white,
        profile=page.iccprofile if isinstance(page.iccprofile, bytes) else None,
        exif=exif.tobytes().removeprefix(pictures.EXIF_PREFIX) if exif else None,
        dpi=(dpi[0], dpi[1]) if len(dpi) == 2 and min(dpi) > 0 else None,
    )


def _ratios(page: TiffPage, name: str) -> tuple[float, ...]:
    """Return a tag's rational numbers; none if it is absent, or divides by zero."""
    parts = np.ravel(page.tags.valueof(name, ()))
    if parts.size % 2 or parts.dtype.kind not in "iu" or not parts[1::2].all():
        return ()
    return tuple((parts[0::2] / parts[1::2]).tolist())


def _encoding_of(pixels: PixelFormat) -> Encoding:
    plain = Encoding(pixels.dtype, pixels.bits)
    missing: tuple[float, ...] = ()
    if pixels.no_data:
        marker = float(pixels.no_data.replace(",", "."))
        if plain.is_float:
            with np.errstate(over="ignore"):
                marker = float(pixels.dtype.type(marker).real)
        missing = (marker,) if plain.holds(marker) else ()

    along_bands = [-1 if axis == "S" else 1 for axis in pixels.axes]
    scale, offset = (
        numbers[0] if len(set(numbers)) == 1 else np.reshape(numbers, along_bands)
        for numbers in (pixels.scales, pixels.offsets)
    )
    return Encoding(pixels.dtype, pixels.bits, missing=missing, scale=scale, offset=offset)


def _gdal_fields(page: TiffPage) -> tuple[str | None, tuple[float, ...], tuple[float, ...]]:
    """Return a page's no-data value, scales and offsets. Programs often give them with the first page alone."""
    first = page.parent.pages.first
    inherited = first.tags if (first.dtype, first.samplesperpixel) == (page.dtype, page.samplesperpixel) else page.tags
    no_data = page.tags.valueof("GDAL_NODATA") or inherited.valueof("GDAL_NODATA")
    metadata = page.tags.valueof("GDAL_METADATA") or inherited.valueof("GDAL_METADATA", "")

    by_role = {"scale": [1.0] * page.samplesperpixel, "offset": [0.0] * page.samplesperpixel}
    if "role=" in metadata:
        for item in ElementTree.fromstring(metadata).iter("Item"):
            role = item.get("role", "").lower()
            if role in by_role and item.text:
                by_role[role][int(item.get("sample", 0))] = float(item.text)
    return no_data, tuple(by_role["scale"]), tuple(by_role["offset"])
