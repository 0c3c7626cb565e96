"""PNG and JPEG, and conversions between pictures. Pillow reads PNG independently, and imagecodecs JPEG."""

import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from fastnmm._cli import errors
from fastnmm._cli.formats.pictures import Jpeg
from tests.cli.samples import PICTURE, denoised, picture, rms

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def seen(name):
    """The upright RGBA pixels."""
    with Image.open(name) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"), int)


def photograph(rng):
    return Image.fromarray(picture(rng, np.uint8, (), (3,)))


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "Maker"
    return exif


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_denoise_png(run, rng, dtype, channels, suffix):
    x = picture(rng, dtype, (), channels)
    imagecodecs.imwrite("x.png", x)
    run(f"denoise x.png y.{suffix}")
    expected = x.copy()
    colours = np.s_[..., : 3 if channels[0] > 2 else 1] if channels else ...
    expected[colours] = denoised(x[colours], channel_axis=2 if channels else None)
    assert_array_equal(imagecodecs.imread(f"y.{suffix}"), expected, strict=True)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("1", "L", "LA", "RGB", "RGBA", "P")),
        ("P", {"transparency": bytes(range(200))}),
        ("P", {"bits": 4}),
        ("L", {"transparency": 40}),
        ("RGB", {"transparency": (0, 0, 0)}),
    ],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_png_round_trip(run, rng, mode, options, suffix):
    Image.fromarray(picture(rng, np.uint8, (), (4,))).convert("RGBA" if "A" in mode else "RGB").convert(mode).save(
        "x.png", **options
    )
    run(f"denoise x.png y.{suffix} --sigma 0")
    assert_array_equal(seen(f"y.{suffix}"), seen("x.png"))


def test_png_keeps_its_chunks(run, rng):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "Zoë")
    text.add_text("Comment", "long " * 50, zip=True)
    text.add_itxt("Title", "東京")
    text.add(b"prVt", b"private")
    photograph(rng).save("x.png", pnginfo=text, dpi=(300, 150), icc_profile=PROFILE, exif=turned())
    encoded = Path("x.png").read_bytes()
    Path("x.png").write_bytes(encoded[:-12] + png_chunk(b"tEXt", b"Late\0after the pixels") + encoded[-12:])

    run("denoise x.png y.png")
    with Image.open("x.png") as before, Image.open("y.png") as after:
        assert after.text == before.text
        assert (len(after.text), after.info, after.private_chunks) == (4, before.info, before.private_chunks)
        assert_array_equal(after, denoised(np.asarray(before), channel_axis=2))


def test_an_animated_png_is_refused(run, rng):
    photograph(rng).save("x.png", save_all=True, append_images=[photograph(rng)])
    assert "animated" in run.fails("denoise x.png y.png")


@pytest.mark.parametrize("source", ["png", "jpg", "tif"])
@pytest.mark.parametrize("target", ["png", "jpg", "tif"])
def test_orientation_profile_and_resolution_are_carried(run, rng, source, target):
    photograph(rng).save(f"x.{source}", dpi=(300, 150), icc_profile=PROFILE, exif=turned())
    run(f"denoise x.{source} y.{target} --sigma 0")
    assert seen(f"y.{target}").shape == (80, 64, 4)
    assert rms(seen(f"y.{target}") - seen(f"x.{source}")) <= (2 if target == "jpg" != source else 0)
    with Image.open(f"y.{target}") as result:
        assert result.info["icc_profile"] == PROFILE
        assert_allclose(np.float64(result.info["dpi"]), (300, 150), rtol=1e-3)


def test_an_orientation_in_png_text_is_carried(run, rng):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6"/>')
    photograph(rng).save("x.png", pnginfo=text)
    run("denoise x.png y.tif --sigma 0")
    assert_array_equal(seen("y.tif"), np.rot90(np.asarray(Image.open("x.png").convert("RGBA")), -1))


@pytest.mark.parametrize(("mode", "options"), [("L", {}), ("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True})])
def test_denoise_jpeg(run, rng, mode, options):
    described = {"icc_profile": PROFILE, "exif": turned(), "comment": "café".encode(), "xmp": b"<x/>", "dpi": (96, 96)}
    photograph(rng).convert(mode).save("x.jpg", quality=95, **described, **options)
    x = imagecodecs.imread("x.jpg")
    run("denoise x.jpg y.jpeg --sigma 15")
    assert (
        rms(imagecodecs.imread("y.jpeg") - denoised(x, 15, channel_axis=2 if mode == "RGB" else None).astype(int)) < 2
    )
    with Image.open("x.jpg") as before, Image.open("y.jpeg") as after:
        assert {name: after.info[name] for name in described} == {name: before.info[name] for name in described}

    run("denoise x.jpg same.jpg --sigma 0")
    assert Path("same.jpg").read_bytes() == Path("x.jpg").read_bytes()


@pytest.mark.parametrize("target", ["jpg", "tif", "png"])
def test_cmyk_jpeg(run, rng, target):
    photograph(rng).convert("CMYK").save("x.jpg", quality=95)
    run(f"denoise x.jpg y.{target} --sigma 15")
    assert Image.open(f"y.{target}").mode == ("RGB" if target == "png" else "CMYK")
    assert rms(seen(f"y.{target}")[..., 0] - PICTURE) < 0.9 * rms(seen("x.jpg")[..., 0] - PICTURE)


def test_jpeg_keeps_further_pictures(run, rng):
    """Phones put a gain map or a depth map after the photograph."""
    photograph(rng).save("x.jpg", "MPO", save_all=True, append_images=[photograph(rng).rotate(90)])
    run("denoise x.jpg y.jpg --sigma 15")
    with Image.open("x.jpg") as before, Image.open("y.jpg") as after:
        assert not np.array_equal(after, before)
        before.seek(1)
        after.seek(1)
        assert_array_equal(after, before)


def test_jpegs_thumbnail_is_made_again(run, rng):
    black = io.BytesIO()
    Image.new("RGB", (20, 16)).save(black, "JPEG")
    thumbnail = black.getvalue().ljust(2000, b"\0")
    first = struct.pack("<HHHIII", 1, 274, 3, 1, 1, 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail), 0)
    photograph(rng).save("x.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + first + second + thumbnail)
    run("denoise x.jpg y.jpg --sigma 15")
    with Image.open("y.jpg") as result:
        (child,) = result.get_child_images()
        assert rms(np.asarray(child, int) - np.asarray(result.resize((20, 16)))) < 6


def test_what_jpeg_cannot_hold(run, rng):
    x = picture(rng, np.uint16, (), (4,))
    imagecodecs.imwrite("x.png", x)
    assert "transparent" in run.fails("denoise x.png y.jpg")
    x[..., 3] = 65535
    imagecodecs.imwrite("x.png", x)
    run("denoise x.png y.jpg --sigma 0")
    assert rms(imagecodecs.imread("y.jpg") - x[..., :3] / 257) < 2


def test_damaged_exif_is_no_reason_to_refuse(run, rng):
    photograph(rng).save("x.jpg", exif=b"Exif\0\0II*\0\x08")
    for target in "jpg", "png", "tif":
        run(f"denoise x.jpg y.{target} --sigma 15")
        assert imagecodecs.imread(f"y.{target}").shape == (64, 80, 3)
        assert "damaged" in run.warnings


def test_an_absurd_picture_is_refused(run, rng):
    for name in "x.png", "x.jpg", "x.tif":
        photograph(rng).save(name)
    png = Path("x.png").read_bytes()
    Path("x.png").write_bytes(png[:8] + png_chunk(b"IHDR", struct.pack(">II", 10**5, 10**5) + png[24:29]) + png[33:])
    jpeg = Path("x.jpg").read_bytes()
    Path("x.jpg").write_bytes(jpeg.replace(struct.pack(">HH", 64, 80), struct.pack(">HH", 60_000, 60_000), 1))
    with tifffile.TiffFile("x.tif", mode="r+") as file:
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[name].overwrite(10**5, dtype="I")
    for name in "x.png", "x.jpg", "x.tif":
        assert "is 500,000,000" in run.fails(f"denoise {name} y.npy")


@pytest.mark.filterwarnings("error")
def test_a_photograph_of_200_megapixels_is_read(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "x.jpg")
    (recording,) = Jpeg().read(tmp_path / "x.jpg")
    assert recording.values.shape == (12240, 16320)
    assert recording.values.min() == recording.values.max() == 90


def test_a_large_file_may_pass_the_limit_if_it_has_the_bytes(run, rng, monkeypatch):
    monkeypatch.setattr(errors, "MOST_IN_MEMORY", 1000)
    photograph(rng).save("honest.png")
    Image.new("RGB", (500, 500)).save("blank.png")
    run("denoise honest.png y.tif --sigma 0")
    assert "100 for each byte" in run.fails("denoise blank.png y.tif")


@pytest.mark.parametrize("name", ["plain.tif", "lzw.tif", "imagej.tif", "pillow.tif", "x.png", "x.jpg"])
def test_a_truncated_picture_is_refused(run, rng, name):
    x = picture(rng, np.uint8, (5,))
    tifffile.imwrite("plain.tif", x, metadata=None)
    tifffile.imwrite("lzw.tif", x, compression="lzw")
    tifffile.imwrite("imagej.tif", x, imagej=True)
    Image.fromarray(x[0]).save("pillow.tif", save_all=True, append_images=[Image.fromarray(page) for page in x[1:]])
    imagecodecs.imwrite("x.png", x[0])
    imagecodecs.imwrite("x.jpg", x[0])
    whole = Path(name).read_bytes()
    for length in np.linspace(0, 0.99 * len(whole), 23).astype(int):
        Path(name).write_bytes(whole[:length])
        assert "truncated" in run.fails(f"denoise {name} out.npy")


def test_what_a_decoder_passes_over_gets_a_warning(run, rng):
    photograph(rng).save("x.png")
    whole = Path("x.png").read_bytes()
    Path("x.png").write_bytes(whole[:33] + png_chunk(b"iCCP", b"name\0\0" + 99 * b"not zlib") + whole[33:])
    run("denoise x.png y.tif --sigma 0")
    assert "iCCP" in run.warnings
    assert_array_equal(tifffile.imread("y.tif"), imagecodecs.png_decode(whole))


def test_exif_after_a_pngs_samples_is_carried(run, rng):
    photograph(rng).save("x.png")
    whole = Path("x.png").read_bytes()
    Path("x.png").write_bytes(whole[:-12] + png_chunk(b"eXIf", turned().tobytes()[6:]) + whole[-12:])
    run("denoise x.png y.jpg --sigma 0")
    assert (seen("y.jpg").shape, run.warnings) == ((80, 64, 4), "")


def test_jpeg_keeps_what_follows_its_end(run, rng):
    """Phones put a video there, in which the mark of a picture's end can occur."""
    photograph(rng).save("x.jpg", progressive=True)
    trailer = b"video\xff\xd9and more"
    Path("x.jpg").write_bytes(Path("x.jpg").read_bytes() + trailer)
    run("denoise x.jpg y.jpg --sigma 15")
    result = Path("y.jpg").read_bytes()
    assert result.endswith(b"\xff\xd9" + trailer)
    assert result.count(b"JFIF") == 1
