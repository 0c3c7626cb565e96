"""The samples of one TIFF page: what they mean, and their coding, which tifffile does."""

import enum
import io
import json
import math
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR, SAMPLEFORMAT, TIFF, TiffPage, TiffTag

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.recording import Appearance, ColourSpace, Encoding, PerChannel, channels_last
from fastnmm._cli.formats.tiff.directories import Directory, Entry, copy_of, integers
from fastnmm._cli.streaming import WORKERS
from fastnmm._engine.tasks import thread_count
from fastnmm._types import Array

SPACES: dict[int, ColourSpace] = {
    PHOTOMETRIC.MINISWHITE: "inverted",
    PHOTOMETRIC.MINISBLACK: "light",
    PHOTOMETRIC.RGB: "light",
    PHOTOMETRIC.PALETTE: "light",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}
# The compressions that we read, by tifffile's names. Those of the first two sets are also written.
WITHOUT_PREDICTOR = {"NONE", "PACKBITS"}
WITH_PREDICTOR = {"LZW", "ADOBE_DEFLATE", "DEFLATE", "LZMA", "ZSTD"}
JPEG = {"JPEG", "OJPEG", "ALT_JPEG", "JPEG_LOSSY"}
JPEG_2000 = {"JPEG2000", "JPEG_2000_LOSSY", "APERIO_JP2000_YCBC", "APERIO_JP2000_RGB"}
OTHER_CODECS = {"CCITTRLE", "CCITTFAX3", "CCITTFAX4", "LERC", "PNG", "WEBP", "JPEGXL", "JPEGXR", "JPEGXR_NDPI"}
COMPRESSIONS = WITHOUT_PREDICTOR | WITH_PREDICTOR | JPEG | JPEG_2000 | OTHER_CODECS
TURNED = range(2, 9)  # the orientations other than upright
UNITS_IN_AN_INCH = {2: 1, 3: 2.54, 4: 25.4, 5: 25_400}  # by ResolutionUnit: inch, centimetre, millimetre, micrometre
TILE_STEP = 16  # a tile's sides must be multiples of this
SHAPE_SLACK = 0.02  # a copy's proportions may be off by this share, and by a pixel, through rounding or padding

# The tags that we act on. Every other is copied without being understood.
WIDTH, BITS_PER_SAMPLE, INTERPRETATION, DESCRIPTION, ORIENTATION, SAMPLES_PER_PIXEL = 256, 258, 262, 270, 274, 277
SUB_PAGES = 330
SEGMENT_TAGS = {324: 325, 273: 279, 513: 514}  # the offsets of tiles, strips or old JPEG, and their sizes
OF_THE_PLACES = {SUB_PAGES, *SEGMENT_TAGS, *SEGMENT_TAGS.values()}
OF_THE_LAYOUT = {256, 257, 258, 259, 277, 278, 284, 317, 322, 323, 339, 32997, 32998}  # taken from the encoder
OF_THE_OLD_CODEC = {266, 288, 289, 292, 293, 347, *range(512, 522), 50674}  # bit order, free space, fax, JPEG, LERC
OF_THE_OLD_DTYPE = {280, 281, 301, 340, 341}  # the range of the samples, and a table with an entry for each value
OF_THE_OLD_COLOURS = {320, 529, 530, 531, 532}  # a palette, and YCbCr


class PixelFormat(NamedTuple):
    """The form in which we hand over a page's samples. Pages that agree in it can make one array."""

    shape: tuple[int, ...]
    axes: str
    encoding: Encoding
    photometric: int
    extra_samples: tuple[int, ...]

    @property
    def band_axis(self) -> int | None:
        return self.axes.index("S") if "S" in self.axes else None

    def fits_in_place(self, page: TiffPage, encoding: Encoding) -> bool:
        """Return whether new samples can be written over those of a page, byte for byte."""
        return bool(page.is_final and page.dataoffsets[0] and page.shape == self.shape and page.dtype == encoding.dtype)

    def alpha_channels(self) -> tuple[int, ...]:
        count = 1 if self.band_axis is None else self.shape[self.band_axis]
        if self.photometric == PHOTOMETRIC.RGB and count == 4 and not self.extra_samples:  # as old programs write it
            return (3,)
        first_extra = count - len(self.extra_samples)
        return tuple(first_extra + at for at, meaning in enumerate(self.extra_samples) if meaning and first_extra > 0)

    def with_chroma_signs_flipped(self, samples: Array) -> Array:
        """Return CIELab with the top bits of a and b flipped. They are signed, in an unsigned type, and jump at 0."""
        if self.photometric != PHOTOMETRIC.CIELAB or self.band_axis is None or samples.dtype.kind != "u":
            return samples
        flipped = samples.copy()
        np.moveaxis(flipped, self.band_axis - len(self.axes), 0)[1:3] ^= 1 << (8 * samples.itemsize - 1)
        return flipped


def compression_of(page: TiffPage) -> str:
    return _value_name(COMPRESSION, page.compression)


def _value_name(kind: type[enum.IntEnum], value: int) -> str:
    """Return tifffile's name for the value of a tag, or else the number."""
    return next((member.name for member in kind if member == value), str(value))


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
        return PixelFormat(shape, "YXS", Encoding.named("uint8"), PHOTOMETRIC.RGB, extra_samples)

    is_given = page.photometric or "PhotometricInterpretation" in page.tags
    photometric = page.photometric if is_given else PHOTOMETRIC.MINISBLACK
    if photometric == PHOTOMETRIC.YCBCR and _is_decoded_to_rgb(page):
        photometric = PHOTOMETRIC.RGB
    return PixelFormat(page.shape, page.axes, _encoding_of(page), photometric, extra_samples)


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
    advice = "save it as a plain TIFF, for example with gdal_translate or tiffcp"
    return Unsupported(f"{page.parent.filename} has {variant}, which we cannot read rightly; {advice}")


def decode(page: TiffPage, pixels: PixelFormat) -> Array:
    """Return a page's samples, in the form that `pixel_format` gave."""
    if compression_of(page) == "LERC":
        segments = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
        masks = (imagecodecs.lerc_decode(segment, masks=True)[1] for segment, _ in segments if segment)
        if not all(mask is None or mask.all() for mask in masks):  # tifffile would put zeros in the gaps
            raise _refusal(page, "LERC compression with a mask of gaps")
    # Absent tiles are gaps. tifffile would fill them with zeros if the mark is not written as exactly this dtype.
    page.nodata = next(iter(pixels.encoding.missing), 0)
    stored: Array = page.asarray() if any(page.dataoffsets) else np.full(page.shape, page.nodata, page.dtype)

    if _has_true_palette(page):
        planes = np.moveaxis(stored, page.axes.index("S"), 0) if "S" in page.axes else stored[None]
        highest = (1 << page.bitspersample) - 1
        extras = [np.rint(plane * (255 / highest)).astype(np.uint8) for plane in planes[1:]]
        return np.dstack([_palette(page)[planes[0].astype(np.intp)], *extras])
    return pixels.with_chroma_signs_flipped(stored.astype(pixels.encoding.dtype, copy=False))


def _palette(page: TiffPage) -> Array:
    """Return an 8-bit colour for each index. Some programs store 8 bits where there should be 16."""
    colours: Array = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def appearance_of(page: TiffPage, pixels: PixelFormat) -> Appearance:
    exif = pictures.exif_tags(None)
    if page.tags.valueof("Orientation") in TURNED:
        exif[ORIENTATION] = int(page.tags.valueof("Orientation"))
    resolution = _ratios(page, "XResolution") + _ratios(page, "YResolution")
    dpi = [dots * UNITS_IN_AN_INCH.get(page.resolutionunit, 0) for dots in resolution]
    is_tinted = pixels.photometric == PHOTOMETRIC.PALETTE and pixels.encoding.dtype.kind == "u"
    return Appearance(
        space=SPACES[pixels.photometric],
        premultiplied=EXTRASAMPLE.ASSOCALPHA in pixels.extra_samples and bool(pixels.alpha_channels()),
        tint=_palette(page) if is_tinted else None,
        luma=_ratios(page, "YCbCrCoefficients") or Appearance().luma,
        black_and_white=_ratios(page, "ReferenceBlackWhite") or Appearance().black_and_white,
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


def _encoding_of(page: TiffPage) -> Encoding:
    """Return how a page stores numbers. Programs often give GDAL's no-data value and scales on the first page alone."""
    first = page.parent.pages.first
    inherited = first.tags if (first.dtype, first.samplesperpixel) == (page.dtype, page.samplesperpixel) else page.tags
    dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
    bits = page.bitspersample if dtype.kind in "iu" and page.bitspersample < 8 * dtype.itemsize else None

    no_data = page.tags.valueof("GDAL_NODATA") or inherited.valueof("GDAL_NODATA")
    missing = Encoding(dtype, bits).as_marks([float(no_data.replace(",", "."))] if no_data else [])
    metadata = page.tags.valueof("GDAL_METADATA") or inherited.valueof("GDAL_METADATA", "")
    scale = _for_each_band(page, metadata, "scale", 1.0)
    return Encoding(dtype, bits, missing=missing, scale=scale, offset=_for_each_band(page, metadata, "offset", 0.0))


def _for_each_band(page: TiffPage, metadata: str, role: str, default: float) -> PerChannel:
    """Return the numbers that GDAL's metadata gives a role."""
    numbers = np.full(page.samplesperpixel, default)
    for item in ElementTree.fromstring(metadata).iter("Item") if "role=" in metadata else ():
        if item.get("role", "").lower() == role and item.text:
            numbers[int(item.get("sample", 0))] = float(item.text)
    along_bands = [-1 if axis == "S" else 1 for axis in page.axes]
    return float(numbers[0]) if len(set(numbers)) == 1 else numbers.reshape(along_bands).tolist()


class Change(NamedTuple):
    """New samples for a page. Both arrays have its planes along a first axis."""

    page: TiffPage
    pixels: PixelFormat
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
        with tifffile.TiffFile(scratch, offset=0) as encoded:
            tags = [tag for tag in page.tags if tag.code not in dropped]
            tags += [tag for tag in encoded.pages.first.tags if tag.code in OF_THE_LAYOUT - own.keys()]
            directory = copy(file, encoded.pages.first, tags)
        file.writelines(plane.data for plane in undescribed)

        entries = [self._reshaped(entry) for entry in directory.entries]
        for code, numbers in own.items():
            field_type = DATATYPE.LONG if code == WIDTH else DATATYPE.SHORT
            entries.append(integers(page.parent.byteorder, code, field_type, numbers))
        return directory._replace(entries=entries)

    def _encoder_arguments(self, plane: Array) -> tuple[Array, dict[str, Any]]:
        """Return what to hand to tifffile, and the options that lay it out and compress it as the old samples were."""
        page = self.page
        axes = self.pixels.axes
        compression = compression_of(page)
        is_writable = compression in WITH_PREDICTOR | WITHOUT_PREDICTOR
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
        has_predictor = page.predictor != PREDICTOR.NONE and compression in WITH_PREDICTOR
        is_supported = plane.itemsize < 8 or plane.dtype.kind == "f"
        options["predictor"] = has_predictor and is_supported  # tifffile picks its kind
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

    def reduced(self, page: TiffPage) -> "Change":
        pixels = pixel_format(page)
        encoding = self.encoding
        after = self._downsampled(self.after[0], page)
        units = [(form.encoding.name, form.photometric) for form in (pixels, self.pixels)]
        if units[0] != units[1] or page.samplesperpixel != self.page.samplesperpixel:
            # A thumbnail in other units, such as 8-bit colour for 16-bit grey, moves by the change in its own units.
            encoding = Encoding(pixels.encoding.dtype, pixels.encoding.bits)
            thumbnail = channels_last(decode(page, pixels), pixels.band_axis)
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


def copy(file: BinaryIO, page: TiffPage, tags: Iterable[TiffTag]) -> Directory:
    """Append a page's segments as they are, and return a directory that has their places and some other tags."""
    offsets = []
    for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
        offsets.append(file.tell() if size else 0)  # 0 is an absent tile
        page.parent.filehandle.seek(offset)
        file.write(page.parent.filehandle.read(size))
    directory = copy_of(tag for tag in tags if tag.code not in OF_THE_PLACES)
    if code := next((code for code in SEGMENT_TAGS if code in page.tags), None):
        directory.places.update({code: offsets, SEGMENT_TAGS[code]: page.databytecounts})
    return directory
