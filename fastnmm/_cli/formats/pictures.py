"""PNG and JPEG files. libpng or Pillow codes the samples, and the rest of a file is copied as it is."""

import io
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile, putchunk

from fastnmm._cli.errors import Unsupported, check_read_whole, check_size, heeding_log
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Appearance, Encoding, Recording, channels_last
from fastnmm._types import Array

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit would refuse a phone's photograph; `check_read_whole` applies ours
BAD_METADATA = SyntaxError, struct.error, ValueError, OSError  # what Pillow raises for it
HIGHEST_DPI = {"JPEG": 65535, "PNG": 0.0254 * 2**31}  # that their integers hold; PNG counts by the metre
EXIF_PREFIX = b"Exif\0\0"  # JPEG has it before the TIFF structure, and PNG does not

# PNG
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_HEAD = struct.Struct(">I4s")  # the length of the body, and the kind
CHECKSUM_SIZE = 4
HEADER = struct.Struct(">IIBB")  # width, height, depth, colour type
CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
# A photograph repeats little but runs. This packs one about as well as libpng's default, several times as fast.
COMPRESSION = {"filter": imagecodecs.PNG.FILTER.PAETH, "strategy": imagecodecs.PNG.STRATEGY.RLE}
OF_THE_SAMPLES = {b"IHDR", b"IDAT", b"iDOT"}  # the last is Apple's index of the pixel data
OF_THE_PIXEL_TYPE = {b"PLTE", b"tRNS", b"bKGD", b"sBIT", b"hIST"}  # these have no meaning with another one

# JPEG
CODING: dict[str, Any] = {"quality": 98, "subsampling": "4:4:4"}  # this moves a sample by about one level
THUMBNAIL_QUALITIES = 90, 75, 60, 45, 30  # tried in turn, until a new thumbnail fits in the place of the old one
LONGEST_SIDE = 65500  # libjpeg's limit
LARGEST_EXIF = 65527  # bytes that fit in a segment
MODES = {1: "L", 3: "RGB", 4: "CMYK"}
START, END = b"\xff\xd8", b"\xff\xd9"
MARKERS = {f"APP{number}": 0xFFE0 + number for number in range(16)} | {"COM": 0xFFFE}  # by Pillow's names
SEGMENT_HEAD = struct.Struct(">HH")  # the marker, and a length that counts its own two bytes
JFIF_SIZE = 18  # bytes of the segment that libjpeg puts first, unless the picture is CMYK
MULTI_PICTURE = b"MPF\0"  # begins the index of any further pictures, such as a gain map
PICTURE_LIST_TAG, THUMBNAIL_START_TAG, THUMBNAIL_SIZE_TAG = 0xB002, 513, 514

Chunks = Sequence[tuple[bytes, bytes]]  # kinds and bodies


def exif_tags(encoded: bytes | None) -> Image.Exif:
    """Return the tags of an Exif block, or of any other small TIFF structure."""
    tags = Image.Exif()
    tags.load(encoded or b"")
    return tags


class _PictureFormat(Format):
    """A format that holds one page."""

    trailer = b""  # what follows the end of the picture

    def _recording(self, pixels: Array, appearance: Appearance, *, has_alpha: bool = False) -> Recording:
        return Recording(
            pixels,
            Encoding(pixels.dtype),
            axis_names=tuple("YXS"[: pixels.ndim]),
            axes=(0, 1),
            channel_axis=2 if pixels.ndim == 3 else None,
            alpha=(pixels.shape[2] - 1,) if has_alpha else (),
            appearance=appearance,
        )

    def _appearance(self, image: Image.Image) -> Appearance:
        """Return what Pillow has found in the header of a file."""
        exif = image.info.get("exif")
        try:
            # Without Exif, an orientation may be in XMP or a PNG's text. PNG's own `getexif` would decode the picture.
            tags = exif_tags(exif) if exif else Image.Image.getexif(image)
            exif = (exif or tags.tobytes()).removeprefix(EXIF_PREFIX) if tags else None
        except BAD_METADATA as error:
            warnings.warn(f"damaged Exif is not carried to another format ({error})", stacklevel=1)
            exif = None
        dpi = image.info.get("dpi")
        return Appearance(
            space="CMYK" if image.mode == "CMYK" else "light",
            profile=image.info.get("icc_profile"),
            exif=exif,
            dpi=(float(dpi[0]), float(dpi[1])) if dpi and min(dpi) > 0 else None,
        )

    def _as_one_page(self, recording: Recording) -> Recording:
        """Return a picture as a viewer shows it."""
        if (pages := recording.page_count(self.name)) > 1:
            raise Unsupported(f"{self.name} holds one page, and the input has {pages}; write a TIFF")
        check_size(f"this {self.name}", recording.values.size, "samples", "write a TIFF")
        return recording.displayed(keep_inks=self.name == "JPEG")

    def _check_dtype(self, encoding: Encoding, *names: str) -> None:
        if encoding.dtype.name not in names:
            rounding = "" if encoding.is_complex else f", or pass --dtype {' or '.join(names)} to round and clip"
            raise Unsupported(f"{self.name} cannot hold {encoding.name}; write a TIFF{rounding}")

    def _stored_pixels(self, recording: Recording) -> Array:
        """Return the rounded samples, as rows, columns and channels, in native byte order."""
        values = channels_last(recording.values, recording.channel_axis)
        stored = recording.encoding.encode_whole(values.reshape(values.shape[-3:]))
        return stored.astype(stored.dtype.name, copy=False)

    def _new_file(self, image: Image.Image, appearance: Appearance | None = None, **options: Any) -> bytes:
        """Return the file that Pillow makes of an image, with a profile, Exif and a resolution if they are given."""
        appearance = appearance or Appearance()
        if appearance.exif:
            options["exif"] = EXIF_PREFIX + appearance.exif
        if appearance.dpi and max(appearance.dpi) < HIGHEST_DPI[self.name]:
            options["dpi"] = appearance.dpi
        encoded = io.BytesIO()
        image.save(encoded, self.name, icc_profile=appearance.profile, **options)
        return encoded.getvalue()


class Png(_PictureFormat):
    name = "PNG"
    chunks: Chunks = ()  # with one empty IDAT, which marks the place of the samples

    def read(self, path: Path) -> list[Recording]:
        encoded = path.read_bytes()
        chunks, self.trailer = self._parse(encoded)
        if b"acTL" in dict(chunks):
            raise Unsupported(f"{path} is an animated PNG; save its frames as a multi-page TIFF")
        width, height, _, colour_type = HEADER.unpack_from(chunks[0][1])
        check_read_whole(path, width * height * CHANNELS_BY_COLOUR_TYPE[colour_type])
        with heeding_log("imagecodecs", fatal="IDAT: incorrect", harmless="Interlace|known incorrect"):
            pixels = imagecodecs.png_decode(encoded)

        others = [(kind, body) for kind, body in chunks if kind != b"IDAT"]
        samples_at = [kind for kind, _ in chunks].index(b"IDAT")
        self.chunks = [*others[:samples_at], (b"IDAT", b""), *others[samples_at:]]
        try:  # with the samples left out, Pillow reads the chunks after them too
            appearance = self._appearance(PngImageFile(io.BytesIO(self._joined(others))))
        except BAD_METADATA as error:
            warnings.warn(f"damaged metadata is not carried to another format ({error})", stacklevel=1)
            appearance = Appearance()
        return [self._recording(pixels, appearance, has_alpha=pixels.shape[2:] in ((2,), (4,)))]

    def _parse(self, encoded: bytes) -> tuple[Chunks, bytes]:
        """Return the chunks of a file, and what follows its end."""
        if not encoded.startswith(PNG_SIGNATURE):
            raise ValueError("it does not begin like one")
        chunks = []
        at = len(PNG_SIGNATURE)
        while at + CHUNK_HEAD.size + CHECKSUM_SIZE <= len(encoded):
            size, kind = CHUNK_HEAD.unpack_from(encoded, at)
            at += CHUNK_HEAD.size
            chunks.append((kind, encoded[at : at + size]))
            at += size + CHECKSUM_SIZE
            if kind == b"IEND":
                return chunks, encoded[at:]
        raise ValueError("it has no end")

    def _joined(self, chunks: Chunks) -> bytes:
        file = io.BytesIO()
        for kind, body in chunks:
            putchunk(file, kind, body)
        return PNG_SIGNATURE + file.getvalue()

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        recording = self._as_one_page(recording).unpacked().retyped(wanted)
        # An array does not say what its channels are, so a second or fourth is taken for alpha.
        allowed = (1, 2, 3, 4) if recording.appearance is None else (2, 4) if recording.alpha else (1, 3)
        if recording.channels not in allowed or len(recording.alpha) > 1:
            given = f"these {recording.channels} channels"
            raise Unsupported(f"PNG holds grey or RGB, with or without alpha, and not {given}; write a TIFF")
        self._check_dtype(recording.encoding, "uint8", "uint16")
        return recording

    def write(self, path: Path, recording: Recording) -> None:
        fresh, _ = self._parse(bytes(imagecodecs.png_encode(self._stored_pixels(recording), **COMPRESSION)))
        # Pillow cannot write every depth, but it writes the other chunks for a picture of one pixel.
        kept = self.chunks or self._parse(self._new_file(Image.new("L", (1, 1)), recording.appearance))[0]
        same_pixel_type = HEADER.unpack_from(kept[0][1]) == HEADER.unpack_from(fresh[0][1])
        chunks = []
        for kind, body in kept:
            if kind in OF_THE_SAMPLES:
                chunks += [new for new in fresh if new[0] == kind]
            elif same_pixel_type or kind not in OF_THE_PIXEL_TYPE:
                chunks.append((kind, body))
        path.write_bytes(self._joined(chunks) + self.trailer)


class Jpeg(_PictureFormat):
    name = "JPEG"
    encoded = b""  # the whole file

    def read(self, path: Path) -> list[Recording]:
        self.encoded = path.read_bytes()
        file = io.BytesIO(self.encoded)
        image = JpegImageFile(file)
        _, end, self.trailer = file.read().partition(END)  # Pillow has stopped at the first scan, past any thumbnail
        if not end:
            raise ValueError("it has no end")
        check_read_whole(path, image.width * image.height * len(image.getbands()))
        self.pixels = np.asarray(image)
        # Adobe's segment says how the old colours were coded.
        self.segments = [(name, body) for name, body in image.applist if (name, body[:5]) != ("APP14", b"Adobe")]
        return [self._recording(self.pixels, self._appearance(image))]

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        recording = self._as_one_page(recording)
        if recording.alpha:
            alpha = np.take(recording.values, recording.alpha, recording.channel_axis)
            if alpha.min() < (1 if recording.encoding.is_float else recording.encoding.highest):
                raise Unsupported("JPEG cannot hold transparent or missing pixels; write a PNG or a TIFF")
        recording = recording._replace(values=recording.colours(), alpha=()).unpacked()
        if recording.appearance and recording.encoding.dtype.name == "uint16" and wanted is None:
            recording = recording.in_bytes()
        recording = recording.retyped(wanted)

        appearance = recording.appearance or Appearance()
        if (channels := recording.channels) not in ((4,) if appearance.space == "CMYK" else (1, 3)):
            raise Unsupported(f"JPEG holds grey, RGB or CMYK, and not these {channels} channels; write a TIFF")
        if max(recording.values.shape) > LONGEST_SIDE:
            raise Unsupported(f"JPEG holds {LONGEST_SIDE} pixels along a side at most; write a PNG or a TIFF")
        if len(appearance.exif or b"") > LARGEST_EXIF and not self.encoded:
            raise Unsupported(f"JPEG holds {LARGEST_EXIF} bytes of Exif at most; write a PNG")
        self._check_dtype(recording.encoding, "uint8")
        return recording

    def write(self, path: Path, recording: Recording) -> None:
        pixels = self._stored_pixels(recording)
        height, width, channels = pixels.shape
        image = Image.frombytes(MODES[channels], (width, height), pixels.data)
        if not self.encoded:
            path.write_bytes(self._new_file(image, recording.appearance, **CODING))
        elif np.array_equal(pixels.ravel(), self.pixels.ravel()):  # coding it again could only lose
            path.write_bytes(self.encoded)
        else:
            path.write_bytes(self._with_picture(image))

    def _with_picture(self, image: Image.Image) -> bytes:
        """Return the file that was read, with another first picture."""
        coded = self._new_file(image, **CODING)[len(START) + (0 if image.mode == "CMYK" else JFIF_SIZE) :]
        size = len(START) + sum(SEGMENT_HEAD.size + len(body) for _, body in self.segments) + len(coded)

        head = START
        for name, body in self.segments:
            try:
                if body.startswith(EXIF_PREFIX):
                    body = EXIF_PREFIX + self._with_thumbnail(body.removeprefix(EXIF_PREFIX), image)
                elif body.startswith(MULTI_PICTURE):  # further pictures are found by their distance from this segment
                    old_distance = len(self.encoded) - len(self.trailer) - self.encoded.index(body)
                    body = self._with_pictures_moved(body, size, size - len(head) - SEGMENT_HEAD.size - old_distance)
            except (*BAD_METADATA, KeyError, TypeError):
                warnings.warn(f"the damaged {name} segment is copied as it is", stacklevel=1)
            head += SEGMENT_HEAD.pack(MARKERS[name], len(body) + 2) + body
        return head + coded + self.trailer

    def _with_thumbnail(self, exif: bytes, image: Image.Image) -> bytes:
        """Return Exif whose thumbnail shows this image. Nothing moves, since makers' notes hold fixed offsets."""
        tags = exif_tags(exif).get_ifd(ExifTags.IFD.IFD1)
        start, room = tags.get(THUMBNAIL_START_TAG), tags.get(THUMBNAIL_SIZE_TAG)
        if not start or not room:
            return exif
        width, height = JpegImageFile(io.BytesIO(exif[start : start + room])).size
        if start + room > len(exif) or width * height > image.width * image.height:
            return exif

        thumbnail = ImageOps.pad(image, (width, height)).convert("RGB")  # cameras add black bars too
        for quality in THUMBNAIL_QUALITIES:
            encoded = self._new_file(thumbnail, quality=quality, subsampling="4:2:2", optimize=True)
            if len(encoded) <= room:
                return exif[:start] + encoded.ljust(room, b"\0") + exif[start + room :]
        return exif

    def _with_pictures_moved(self, index: bytes, first_size: int, shift: int) -> bytes:
        """Return a multi-picture index (CIPA DC-007) for a first picture of another size."""
        tags = exif_tags(index.removeprefix(MULTI_PICTURE))
        listed = tags[PICTURE_LIST_TAG]
        record = struct.Struct(f"{tags.endian}III4s")
        moved = b"".join(
            record.pack(kind, size, offset + shift, links) if offset else record.pack(kind, first_size, 0, links)
            for kind, size, offset, links in record.iter_unpack(listed)
        )
        return index.replace(listed, moved, 1)
