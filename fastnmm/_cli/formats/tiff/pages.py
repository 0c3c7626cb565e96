"""One page of a TIFF file: its samples, and what they mean. A `page` is tifffile's."""

from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from fastnmm._cli.errors import Unsupported, require
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Space
from fastnmm._cli.formats.tiff.tags import Photometric, Tag
from fastnmm._cli.streaming import Array, Shape

SPACES = {
    Photometric.MIN_IS_WHITE: Space.INVERTED,
    Photometric.MIN_IS_BLACK: Space.LIGHT,
    Photometric.RGB: Space.LIGHT,
    Photometric.PALETTE: Space.LIGHT,
    Photometric.SEPARATED: Space.CMYK,
    Photometric.YCBCR: Space.YCBCR,
    Photometric.CIELAB: Space.LAB,
    Photometric.ICCLAB: Space.LAB,
}
DECODED_TO_RGB = {6, 7, 33003, 33007, 34892}  # compressions whose decoder converts YCbCr: JPEG's, and Aperio's
PREMULTIPLIED = 1  # the meaning of an extra sample; 0 is none, and 2 is plain alpha
UNITS_IN_AN_INCH = {2: 1, 3: 2.54, 4: 25.4, 5: 25_400}  # by ResolutionUnit: inch, centimetre, millimetre, micrometre


class Gdal(NamedTuple):
    """What GDAL's tags say of the numbers: the mark of a gap, and a scale and an offset for each band."""

    no_data: str | None = None
    scales: tuple[float, ...] = (1.0,)
    offsets: tuple[float, ...] = (0.0,)


class Pixels(NamedTuple):
    """The form in which we hand over a page's samples. Pages that agree in it can make one array."""

    shape: Shape
    axes: str
    dtype: np.dtype[Any]
    bits: int | None
    photometric: int
    extra_samples: tuple[int, ...]
    gdal: Gdal


def _has_true_palette(page: Any) -> bool:
    """The palettes of microscopy only tint an intensity, and it is the intensity that is measured."""
    return bool(page.photometric == Photometric.PALETTE and not (page.parent.is_imagej or page.parent.is_ome))


def pixels_of(page: Any) -> Pixels:
    photometric = page.photometric if Tag.PHOTOMETRIC in page.tags or page.photometric else Photometric.MIN_IS_BLACK
    _refuse_the_unknown(page, photometric)
    extra_samples = tuple(map(int, page.extrasamples))
    if _has_true_palette(page):
        shape = (page.imagelength, page.imagewidth, page.samplesperpixel + 2)
        return Pixels(shape, "YXS", np.dtype(np.uint8), None, Photometric.RGB, extra_samples, Gdal())

    if photometric == Photometric.YCBCR and page.compression in DECODED_TO_RGB and page.axes.endswith("S"):
        photometric = Photometric.RGB
    dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
    is_narrow = dtype.kind in "iu" and isinstance(page.bitspersample, int) and page.bitspersample < 8 * dtype.itemsize
    bits = page.bitspersample if is_narrow else None
    return Pixels(page.shape, page.axes, dtype, bits, photometric, extra_samples, _gdal(page))


def _refuse_the_unknown(page: Any, photometric: int) -> None:
    problem = None
    if photometric not in SPACES:
        problem = f"the photometric interpretation {getattr(photometric, 'name', photometric)}"
    elif page.dtype is None:
        problem = f"samples of {page.bitspersample} bits in sample format {int(page.sampleformat)}"
    elif page.compression not in require("tifffile", "io", "TIFF").TIFF.DECOMPRESSORS:
        problem = f"the compression {getattr(page.compression, 'name', page.compression)}"
    elif page.is_subsampled and (page.compression not in DECODED_TO_RGB or not page.axes.endswith("S")):
        problem = "subsampled YCbCr that is not interleaved JPEG"
    elif _has_true_palette(page) and (Tag.GDAL_NO_DATA in page.tags or page.imagedepth > 1):
        problem = "a palette of classes (it has a no-data value, or a depth)"
    if problem:
        raise Unsupported(f"{page.parent.filename} has {problem}, which we cannot work on; save it as grey or RGB")


def decode(page: Any) -> Array:
    """A page's samples, in the form of `pixels_of`."""
    stored: Array = page.asarray()
    if _has_true_palette(page):
        planes = np.moveaxis(stored, page.axes.index("S"), 0) if "S" in page.axes else stored[None]
        highest = (1 << page.bitspersample) - 1
        extras = [np.rint(plane * (255 / highest)).astype(np.uint8) for plane in planes[1:]]
        return np.dstack([_palette(page)[planes[0].astype(np.intp)], *extras])
    if page.photometric == Photometric.CIELAB:
        return with_chroma_signs_flipped(stored, page.axes)
    return stored.astype(np.uint8) if stored.dtype.kind == "b" else stored


def with_chroma_signs_flipped(samples: Array, axes: str) -> Array:
    """CIELab's a and b are signed, in an unsigned type. Flipping their top bit makes them continuous, and back."""
    if "S" not in axes or samples.dtype.kind != "u":
        return samples
    flipped = samples.copy()
    np.moveaxis(flipped, axes.index("S"), 0)[1:3] ^= 1 << (8 * samples.itemsize - 1)
    return flipped


def _palette(page: Any) -> Array:
    """An 8-bit colour for each index. Some programs store 8 bits where there should be 16."""
    colours: Array = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def alpha_channels(pixels: Pixels) -> tuple[int, ...]:
    count = pixels.shape[pixels.axes.index("S")] if "S" in pixels.axes else 1
    if pixels.photometric == Photometric.RGB and count == 4 and not pixels.extra_samples:  # as old programs write it
        return (3,)
    first_extra = count - len(pixels.extra_samples)
    return tuple(first_extra + at for at, meaning in enumerate(pixels.extra_samples) if meaning and first_extra > 0)


def look_of(page: Any, pixels: Pixels) -> Look:
    orientation = page.tags.valueof(Tag.ORIENTATION)
    is_tinted = pixels.photometric == Photometric.PALETTE and pixels.dtype.kind == "u"
    return Look(
        space=SPACES[Photometric(pixels.photometric)],
        premultiplied=PREMULTIPLIED in pixels.extra_samples and bool(alpha_channels(pixels)),
        tint=_palette(page) if is_tinted else None,
        luma=_ratios(page, Tag.YCBCR_COEFFICIENTS) or Look.luma,
        black_and_white=_ratios(page, Tag.REFERENCE_BLACK_WHITE) or Look.black_and_white,
        profile=page.iccprofile if isinstance(page.iccprofile, bytes) else None,
        exif=pictures.exif_with(int(orientation)) if orientation in pictures.TURNED else None,
        dpi=_dpi(page),
    )


def _ratios(page: Any, code: int) -> tuple[float, ...]:
    """A tag's rational numbers; none if it is absent, or divides by zero."""
    parts = np.ravel(page.tags.valueof(code, ()))
    if parts.size % 2 or parts.dtype.kind not in "iu" or not parts[1::2].all():
        return ()
    return tuple((parts[0::2] / parts[1::2]).tolist())


def _dpi(page: Any) -> tuple[float, float] | None:
    resolution = _ratios(page, Tag.X_RESOLUTION) + _ratios(page, Tag.Y_RESOLUTION)
    if len(resolution) != 2 or min(resolution) <= 0 or page.resolutionunit not in UNITS_IN_AN_INCH:
        return None
    units = UNITS_IN_AN_INCH[page.resolutionunit]
    return resolution[0] * units, resolution[1] * units


def coding_of(pixels: Pixels) -> Coding:
    plain = Coding(pixels.dtype, pixels.bits)
    missing: tuple[float, ...] = ()
    if pixels.gdal.no_data:
        marker = float(pixels.gdal.no_data.replace(",", "."))
        if plain.is_float:
            with np.errstate(over="ignore"):
                marker = float(pixels.dtype.type(marker))
        missing = (marker,) if plain.holds(marker) else ()

    def for_each_band(numbers: tuple[float, ...]) -> Any:
        if len(set(numbers)) == 1:
            return numbers[0]
        return np.reshape(numbers, [-1 if axis == "S" else 1 for axis in pixels.axes])

    scale = for_each_band(pixels.gdal.scales)
    offset = for_each_band(pixels.gdal.offsets)
    return Coding(pixels.dtype, pixels.bits, missing, scale=scale, offset=offset)


def _gdal(page: Any) -> Gdal:
    """Programs that write several pages often give these tags with the first alone."""
    first = page.parent.pages.first
    inherited = first.tags if (first.dtype, first.samplesperpixel) == (page.dtype, page.samplesperpixel) else page.tags
    no_data = page.tags.valueof(Tag.GDAL_NO_DATA) or inherited.valueof(Tag.GDAL_NO_DATA)
    metadata = page.tags.valueof(Tag.GDAL_METADATA) or inherited.valueof(Tag.GDAL_METADATA, "")

    by_role = {"scale": [1.0] * page.samplesperpixel, "offset": [0.0] * page.samplesperpixel}
    if "role=" in metadata:
        for item in ElementTree.fromstring(metadata).iter("Item"):
            role = item.get("role", "").lower()
            if role in by_role and item.text:
                by_role[role][int(item.get("sample", 0))] = float(item.text)
    return Gdal(no_data, tuple(by_role["scale"]), tuple(by_role["offset"]))
