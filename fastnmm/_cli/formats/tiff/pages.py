"""One page of a TIFF file: its samples, and what they mean."""

import enum
import math
from typing import Any, NamedTuple
from xml.etree import ElementTree

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR, SAMPLEFORMAT, TIFF, TiffPage

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.encoding import Encoding
from fastnmm._cli.formats.recording import Appearance, ColourSpace
from fastnmm._cli.streaming import Shape
from fastnmm._types import Array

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
    dtype: np.dtype[Any]
    bits: int | None
    photometric: int
    extra_samples: tuple[int, ...]
    # What GDAL's tags say of the numbers: the mark of a gap, and a scale and an offset for each band.
    no_data: str | None = None
    scales: tuple[float, ...] = (1.0,)
    offsets: tuple[float, ...] = (0.0,)


def compression_of(page: TiffPage) -> str:
    return _name(COMPRESSION, page.compression)


def _name(kind: type[enum.IntEnum], value: int) -> str:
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
    """Return what puts a page outside the variants that tifffile is known to read as GDAL and libtiff do."""
    compression = compression_of(page)
    bits = page.bitspersample
    samples = f"{bits}-bit {_name(SAMPLEFORMAT, page.sampleformat)} samples"
    if page.photometric not in SPACES:
        return f"the photometric interpretation {_name(PHOTOMETRIC, page.photometric)}"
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
            return f"three interleaved {_name(PHOTOMETRIC, page.photometric)} bands in JPEG"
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
    page.nodata = next(iter(encoding_of(pixels).missing), 0)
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


def alpha_channels(pixels: PixelFormat) -> tuple[int, ...]:
    count = pixels.shape[pixels.axes.index("S")] if "S" in pixels.axes else 1
    if pixels.photometric == PHOTOMETRIC.RGB and count == 4 and not pixels.extra_samples:  # as old programs write it
        return (3,)
    first_extra = count - len(pixels.extra_samples)
    return tuple(first_extra + at for at, meaning in enumerate(pixels.extra_samples) if meaning and first_extra > 0)


def appearance_of(page: TiffPage, pixels: PixelFormat) -> Appearance:
    exif = pictures.exif_tags(None)
    if page.tags.valueof("Orientation") in pictures.TURNED:
        exif[pictures.ORIENTATION_TAG] = int(page.tags.valueof("Orientation"))
    resolution = _ratios(page, "XResolution") + _ratios(page, "YResolution")
    dpi = [dots * UNITS_IN_AN_INCH.get(page.resolutionunit, 0) for dots in resolution]
    is_tinted = pixels.photometric == PHOTOMETRIC.PALETTE and pixels.dtype.kind == "u"
    return Appearance(
        space=SPACES[pixels.photometric],
        premultiplied=EXTRASAMPLE.ASSOCALPHA in pixels.extra_samples and bool(alpha_channels(pixels)),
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


def encoding_of(pixels: PixelFormat) -> Encoding:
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
