"""TIFF files. Pillow, and libtiff through imagecodecs, are the independent readers."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageSequence

import fastnmm as nm
from fastnmm._cli.formats import tiff as tiff_format
from tests.cli.samples import PICTURE, denoised, picture, rms

SEGMENTS = {"StripOffsets", "StripByteCounts", "TileOffsets", "TileByteCounts", "SubIFDs"}
GEO_TAGS = [
    (33550, "d", 3, (30.0, 30.0, 0.0), True),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
]
PACKING = (
    '<GDALMetadata><Item name="OFFSET" sample="0" role="offset">5</Item>'
    '<Item name="SCALE" sample="0" role="scale">0.1</Item></GDALMetadata>'
)


def tags(name):
    """Those of each page, but for where its samples are."""
    with tifffile.TiffFile(name) as file:
        return [
            [(tag.code, repr(tag.value)) for tag in page.aspage().tags if tag.name not in SEGMENTS]
            for page in file.pages
        ]


def seen(name):
    """The RGBA pixels of each page."""
    with Image.open(name) as image:
        return [
            np.asarray((page.convert("RGB") if page.mode == "LAB" else page).convert("RGBA"), int)
            for page in ImageSequence.Iterator(image)
        ]


def halved(values):
    return values.reshape(*values.shape[:-2], values.shape[-2] // 2, 2, -1, 2).mean(axis=(-3, -1))


@pytest.mark.parametrize(
    ("dtype", "pages", "channels", "options"),
    [
        (np.uint16, (), (), {}),
        (np.uint16, (), (), {"compression": "lzw", "predictor": True, "rowsperstrip": 7}),
        (np.float32, (3,), (), {"photometric": "minisblack", "compression": "zlib", "predictor": True}),
        (np.uint16, (2,), (3,), {"compression": "zlib", "byteorder": ">"}),
        (np.int16, (), (), {"byteorder": ">"}),
        (np.uint8, (), (), {"photometric": "miniswhite", "tile": (32, 32)}),
        (np.uint8, (), (3,), {"compression": "packbits", "bigtiff": True}),
        (np.uint16, (2, 5), (), {"imagej": True, "metadata": {"axes": "TZYX", "spacing": 0.7, "unit": "um"}}),
        (
            np.uint16,
            (5,),
            (),
            {"imagej": True, "compression": "zlib", "metadata": {"axes": "ZYX", "Labels": list("abcde")}},
        ),
    ],
)
def test_everything_but_the_samples_is_kept(run, rng, dtype, pages, channels, options):
    x = picture(rng, dtype, pages, channels)
    others = [*GEO_TAGS, (274, "H", 1, 6, True), (315, "s", 0, "Zoë".encode(), True), (65000, "I", 2, (1, 2), True)]
    tifffile.imwrite("x.tif", x, resolution=(72.5, 300), resolutionunit="centimeter", extratags=others, **options)
    expected = denoised(x, axes=(len(pages), len(pages) + 1), channel_axis=-1 if channels else None)
    for flags, samples in ("--sigma 0", x), ("", expected):
        run(f"denoise x.tif y.TIFF {flags}")
        assert_array_equal(imagecodecs.tiff_decode(Path("y.TIFF").read_bytes(), None).reshape(x.shape), samples)
        assert_array_equal(tifffile.imread("y.TIFF"), samples, strict=True)
        assert tags("y.TIFF") == tags("x.tif")


def test_an_uncompressed_file_changes_only_in_its_samples(run, rng):
    x = picture(rng, np.uint16, (5,))
    tifffile.imwrite("x.tif", x)
    original = Path("x.tif").read_bytes() + b"a maker's own data"
    Path("x.tif").write_bytes(original)
    run("denoise x.tif x.tif")
    assert Path("x.tif").read_bytes() == original.replace(x.tobytes(), denoised(x, axes=(1, 2)).tobytes())


def test_exif_and_a_resolution_of_0_over_0_are_kept(run, rng):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.LensModel: "50 mm"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    Image.fromarray(picture(rng, np.uint8)).save("x.tif", exif=exif.tobytes(), dpi=(7, 7))
    with tifffile.TiffFile("x.tif", mode="r+") as file:
        file.pages[0].tags["XResolution"].overwrite((0, 0))
    run("denoise x.tif y.tif --dtype float32")
    run("denoise x.tif y.png")
    with Image.open("y.tif") as result, Image.open("y.png") as converted:
        assert result.getexif().get_ifd(ExifTags.IFD.Exif) == {ExifTags.Base.LensModel: "50 mm"}
        assert result.getexif().get_ifd(ExifTags.IFD.GPSInfo) == {ExifTags.GPS.GPSLatitudeRef: "N"}
        assert result.tag_v2[282].denominator == 0
        assert "dpi" not in converted.info


def test_a_file_that_outgrows_tiff_becomes_bigtiff(run, rng, monkeypatch):
    x = picture(rng, np.uint16, (5,))
    tifffile.imwrite("x.tif", x)
    monkeypatch.setattr(tiff_format, "CLASSIC_LIMIT", 100_000)
    run("denoise x.tif y.tif --sigma 0 --dtype float32")
    assert Path("y.tif").read_bytes().startswith(b"II+")
    assert_array_equal(imagecodecs.tiff_decode(Path("y.tif").read_bytes(), None), x)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_no_data_is_a_gap_and_a_scale_is_kept(run, rng, compression):
    x = picture(rng, np.uint8).astype(np.int16)
    gaps = rng.random(x.shape) < 0.1
    gdal = [*GEO_TAGS, (42112, "s", 0, PACKING, True), (42113, "s", 0, "-9999", True)]
    tifffile.imwrite("x.tif", np.where(gaps, -9999, x), extratags=gdal, compression=compression)
    expected = nm.denoise(np.where(gaps, np.nan, x).astype("f4"))

    assert run("denoise x.tif y.tif")["scale"] == 0.1
    assert_array_equal(Image.open("y.tif"), np.where(gaps, -9999, expected.round()))
    assert tags("y.tif") == tags("x.tif")
    run("denoise x.tif y.npy")
    assert_allclose(np.load("y.npy"), 0.1 * expected.astype(float) + 5)


def test_gdals_tags_serve_all_pages_and_each_band_has_its_scale(run, rng):
    x = picture(rng, np.int16, (2,), (2,))
    x[:, 5, 5] = -9999
    gdal = [(42112, "s", 0, PACKING, True), (42113, "s", 0, "-9999", True)]
    tifffile.imwrite("x.tif", x, photometric="minisblack", planarconfig="contig", extratags=gdal)
    run("denoise x.tif y.npy --sigma 0")
    assert_allclose(np.load("y.npy"), np.where(x == -9999, np.nan, x * [0.1, 1] + [5, 0]))


def test_no_data_and_masks_become_transparent(run, rng):
    x = np.maximum(picture(rng, np.uint8, (), (3,)), 1)
    x[:9] = 0
    tifffile.imwrite("marked.tif", x, extratags=[(42113, "s", 0, "0", True)])
    tifffile.imwrite("masked.tif", x, metadata=None, compression="zlib")
    tifffile.imwrite("masked.tif", x[..., 0] > 0, photometric="mask", subfiletype=4, metadata=None, append=True)
    for name in "marked", "masked":
        run(f"denoise {name}.tif y.png --sigma 0")
        assert_array_equal(Image.open("y.png"), np.dstack([x, 255 * (x[..., 0] > 0)]))
    run("denoise masked.tif y.tif")
    assert_array_equal(tifffile.imread("y.tif", key=1), x[..., 0] > 0)


def write_in_mode(rng, mode):
    rgba = picture(rng, np.uint8, (), (4,))
    image = Image.fromarray(rgba[..., :3])
    match mode:
        case "white":
            tifffile.imwrite("x.tif", rgba[..., 0], photometric="miniswhite")
        case "premultiplied":
            tifffile.imwrite("x.tif", np.asarray(Image.fromarray(rgba).convert("RGBa")), extrasamples=["assocalpha"])
        case "planes":
            tifffile.imwrite("x.tif", rgba.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
        case "shaped palette":
            tifffile.imwrite(
                "x.tif", rgba[..., 0], colormap=257 * np.arange(256, dtype="u2") // np.uint16([[1], [2], [3]])
            )
        case "jpeg":
            tifffile.imwrite("x.tif", rgba[..., :3], compression="jpeg", subsampling=(1, 1))
        case "PA":
            with_alpha = image.quantize().convert("PA")
            with_alpha.putalpha(Image.fromarray(rgba[..., 3]))
            with_alpha.save("x.tif")
        case "1":
            image.convert("1").save("x.tif", compression="group4")
        case _:
            image.convert(mode).save("x.tif", compression="tiff_lzw")


MODES = ["white", "premultiplied", "planes", "shaped palette", "jpeg", "P", "PA", "LA", "YCbCr", "LAB", "CMYK"]


@pytest.mark.parametrize("mode", [*MODES, "1"])
@pytest.mark.parametrize("target", ["tif", "png"])
def test_the_same_picture_comes_out(run, rng, mode, target):
    write_in_mode(rng, mode)
    run(f"denoise x.tif y.{target} --sigma 0")
    rounding = target == "png" and mode in ("premultiplied", "YCbCr")
    assert_allclose(seen(f"y.{target}"), seen("x.tif"), atol=int(rounding))
    if target == "tif" and mode in ("jpeg", "1"):
        assert Image.open("y.tif").info["compression"] == "tiff_adobe_deflate"


@pytest.mark.parametrize("mode", MODES)
def test_either_format_gets_the_same_denoised_picture(run, rng, mode):
    write_in_mode(rng, mode)
    run("denoise x.tif y.tif --sigma 10")
    run("denoise x.tif y.png --sigma 10")
    (before,), (tiff,), (png,) = seen("x.tif"), seen("y.tif"), seen("y.png")
    assert np.median(np.abs(tiff - png)) <= 1
    assert rms(np.diff(tiff[..., :3], axis=0)) < 0.95 * rms(np.diff(before[..., :3], axis=0))
    assert_array_equal(tiff[..., 3], before[..., 3])
    with tifffile.TiffFile("y.tif") as file:
        assert file.series[0].shape == file.pages[0].shape


@pytest.mark.parametrize("bits", [2, 4, 12])
@pytest.mark.parametrize("compression", [1, 8])
def test_narrow_samples(run, rng, bits, compression):
    x = rng.integers(1 << bits, size=(30, 41))
    rows = np.packbits((x[..., None] >> np.arange(bits)[::-1] & 1).reshape(30, -1), axis=1)
    tifffile.imwrite("x.tif", rows, compression=compression, metadata=None)
    with tifffile.TiffFile("x.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(41)
        file.pages[0].tags["BitsPerSample"].overwrite(bits)
    for target in "y.tif", "y.png":
        run(f"denoise x.tif {target} --sigma 0")
        assert_array_equal(Image.open(target), x * (255 // (2**bits - 1)) if bits < 8 else x)
    assert tags("y.tif") == tags("x.tif")


def test_each_page_has_its_own_palette(run, rng):
    first, *others = (Image.fromarray(picture(rng, np.uint8, (), (3,))).quantize(8 << page) for page in range(3))
    first.save("x.tif", save_all=True, append_images=others)
    run("denoise x.tif y.tif --sigma 0")
    assert_array_equal(seen("y.tif"), seen("x.tif"))


def test_mixed_pages_stay_in_order(run, rng):
    pages = [*picture(rng, np.uint8, (3,)), picture(rng, np.uint16)[:30], picture(rng, np.uint8)]
    with tifffile.TiffWriter("x.tif") as file:
        for number, page in enumerate(pages):
            file.write(page, compression="lzw" if number % 2 else None, description=f"page {number}", metadata=None)
    assert len(run("denoise x.tif y.tif")["images"]) == 2
    assert tags("y.tif") == tags("x.tif")
    for number, page in enumerate(pages):
        assert_allclose(imagecodecs.tiff_decode(Path("y.tif").read_bytes(), number), denoised(page), atol=1)
    assert "different sizes" in run.fails("denoise x.tif y.npy")


def test_pages_that_were_appended_make_a_volume(run, rng):
    x = picture(rng, np.uint16, (6,))
    for number, page in enumerate(x):
        tifffile.imwrite("x.tif", page, append=True, compression="lzw" if number % 2 else None)
    run("denoise x.tif y.npy --axes 0 1 2 --dtype float32")
    assert_array_equal(np.load("y.npy"), nm.denoise(x), strict=True)
    assert "one page" in run.fails("denoise x.tif y.png")


@pytest.mark.parametrize(
    ("options", "within"),
    [({"ome": True}, True), ({}, True), ({}, False), ({"shaped": False}, True), ({"shaped": False}, False)],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_pyramid_is_made_again(run, rng, options, within, compression):
    x = picture(rng, np.uint16, (2,))
    x[1] //= 2
    with tifffile.TiffWriter("x.tif", **options) as file:
        file.write(x, subifds=2 if within else None, compression=compression, tile=(16, 16))
        for step in 2, 4:
            file.write(x[:, ::step, ::step], subfiletype=1, compression=compression)
    run("denoise x.tif y.tif --dtype float32")
    with tifffile.TiffFile("y.tif") as file:
        full, half, quarter = (level.asarray() for level in file.series[0].levels)
    assert_array_equal(full, nm.denoise(x, axes=(1, 2)) if not options.get("ome") else nm.denoise(x, channel_axis=0))
    assert_allclose(half, halved(full), rtol=1e-5)
    assert_allclose(quarter, halved(halved(full)), rtol=1e-5)


def test_a_thumbnail_is_made_again_and_a_label_is_not(run, rng):
    x = picture(rng, np.uint16)
    thumbnail = np.dstack(3 * [np.rint(halved(x) / 257).astype(np.uint8)])
    label = picture(rng, np.uint8)[:9]
    with tifffile.TiffWriter("x.tif", shaped=False) as file:
        file.write(thumbnail, subfiletype=1)
        file.write(x, compression="zlib")
        file.write(label, subfiletype=1, compression="jpeg")
    run("denoise x.tif y.tif")
    run("denoise x.tif y.png")
    assert_array_equal(Image.open("y.png"), denoised(x))
    assert_allclose(seen("y.tif")[0][..., 1], halved(denoised(x)) / 257, atol=1.1)
    assert_array_equal(seen("y.tif")[2], seen("x.tif")[2])


@pytest.mark.parametrize("flags", ["", "--dtype float32"])
def test_ome_with_two_images_and_channel_names(run, rng, flags):
    images = picture(rng, np.uint16, (2,)), picture(rng, np.uint16, (5,))[:, :40]
    with tifffile.TiffWriter("x.ome.tif") as file:
        file.write(images[0], metadata={"axes": "CYX", "Name": "Zelle µ", "Channel": {"Name": ["DAPI", "GFP"]}})
        file.write(images[1], metadata={"axes": "ZYX", "PhysicalSizeZ": 0.7, "SignificantBits": 16})
    xml = tifffile.tiffcomment("x.ome.tif")
    uuid = tifffile.xml2dict(xml)["OME"]["UUID"]
    xml = xml.replace('PlaneCount="2"/>', f'PlaneCount="2"><UUID FileName="x.ome.tif">{uuid}</UUID></TiffData>')
    tifffile.tiffcomment("x.ome.tif", xml.encode())

    run(f"denoise x.ome.tif clean.ome.tif {flags}")
    expected = xml.replace("x.ome.tif", "clean.ome.tif")
    if flags:
        expected = expected.replace('"uint16"', '"float"').replace('SignificantBits="16"', 'SignificantBits="32"')
    with tifffile.TiffFile("clean.ome.tif") as file:
        assert file.ome_metadata == expected != xml
        first, second = (series.asarray() for series in file.series)
    assert_allclose(
        first, nm.denoise(images[0], channel_axis=0).clip(*([-np.inf, np.inf] if flags else [0, 65535])), atol=0.5
    )
    assert second.shape == images[1].shape
    assert "OME-TIFF cannot hold" in run.fails("denoise x.ome.tif y.tif --dtype float16")


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_imagej_keeps_its_metadata_and_its_samples_together(run, rng, truncate, dtype):
    x = picture(rng, np.uint8, (5, 2))[..., :63, :79]
    metadata = {"axes": "ZCYX", "unit": "XXm", "spacing": 0.7, "Info": "Größe", "Ranges": (0.0, 99.0, 1.0, 50.0)}
    tifffile.imwrite("x.tif", x, imagej=True, metadata=metadata, truncate=truncate, byteorder=">")
    Path("x.tif").write_bytes(Path("x.tif").read_bytes().replace(b"unit=XXm", "unit=µm".encode()))
    run(f"denoise x.tif y.tif --dtype {dtype} --axes ZYX")
    expected = (nm.denoise if dtype == "float32" else denoised)(x, axes=(0, 2, 3), channel_axis=1)
    with tifffile.TiffFile("x.tif") as before, tifffile.TiffFile("y.tif") as after:
        assert after.imagej_metadata == before.imagej_metadata
        assert (after.imagej_metadata["unit"], after.series[0].axes) == ("µm", "ZCYX")
        start = after.pages[0].dataoffsets[0]
    as_imagej_reads = np.fromfile("y.tif", expected.dtype.newbyteorder(">"), x.size, offset=start)
    assert_array_equal(as_imagej_reads, expected.ravel())


def test_an_ome_series_that_was_stopped_early(run, rng):
    x = picture(rng, np.uint16, (5,))
    tifffile.imwrite("x.ome.tif", x, metadata={"axes": "TYX"})
    tifffile.tiffcomment("x.ome.tif", tifffile.tiffcomment("x.ome.tif").replace('SizeT="5"', 'SizeT="8"').encode())
    run("denoise x.ome.tif y.tif")
    assert_array_equal(imagecodecs.tiff_decode(Path("y.tif").read_bytes(), None), denoised(x, axes=(1, 2)))
    run("denoise x.ome.tif y.npy --sigma 0")
    assert_array_equal(np.load("y.npy"), np.concatenate([x, np.full_like(x[:3], np.nan, float)]))


def test_imagejs_palette_only_tints(run, rng):
    x = picture(rng, np.uint8)
    green = np.outer([0, 257, 0], np.arange(256)).astype("u2")
    tifffile.imwrite("x.tif", x, imagej=True, colormap=green)
    for target in "y.tif", "y.png", "y.npy":
        run(f"denoise x.tif {target}")
    assert_array_equal(np.load("y.npy"), denoised(x))
    assert_array_equal(tifffile.imread("y.tif"), denoised(x))
    assert_array_equal(seen("y.png"), seen("y.tif"))


def test_an_array_gets_what_the_samples_mean(run, rng):
    write_in_mode(rng, "white")
    run("denoise x.tif y.npy --sigma 0")
    assert_array_equal(np.load("y.npy"), Image.open("x.tif"))


def test_floats_become_a_png_only_with_a_dtype(run, rng):
    x = picture(rng, np.uint16)
    tifffile.imwrite("x.tif", np.float32(x))
    assert "--dtype" in run.fails("denoise x.tif y.png")
    run("denoise x.tif y.png --dtype uint16")
    assert_array_equal(Image.open("y.png"), denoised(x))


def test_what_we_do_not_understand_is_named(run):
    x = PICTURE.astype("u2")
    tifffile.imwrite("mosaic.tif", x, photometric="cfa")
    tifffile.imwrite("codec.tif", x)
    with tifffile.TiffFile("codec.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(32809)
    tifffile.imwrite("bands.tif", np.dstack(5 * [x]), photometric="minisblack", planarconfig="contig")
    tifffile.imwrite("stack.tif", x, extratags=[(33628, "I", 2, (0, 0), True)], metadata=None)
    assert "CFA" in run.fails("denoise mosaic.tif y.tif")
    assert "THUNDERSCAN" in run.fails("denoise codec.tif y.tif")
    assert "5 channels" in run.fails("denoise bands.tif y.png")
    assert "MetaMorph" in run.fails("denoise stack.tif y.tif --dtype float32")


def overwrite(name, **values):
    with tifffile.TiffFile(name, mode="r+") as file:
        for tag, value in values.items():
            file.pages[0].tags[tag].overwrite(value)


@pytest.mark.parametrize(
    ("dtype", "no_data"),
    [("f4", "-3.4028235e38"), ("f4", "-3.40282346638529e+38"), ("f4", "nan"), ("i2", "-9999.0"), ("u1", "255")],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_absent_tiles_are_gaps(run, rng, dtype, no_data, compression):
    tile = rng.integers(1, 200, (32, 32)).astype(dtype)
    options = {"tile": (32, 32), "compression": compression, "extratags": [(42113, "s", 0, no_data, True)]}
    tifffile.imwrite("x.tif", iter([tile, None, None, tile]), shape=(64, 64), dtype=dtype, **options)
    gap = np.full(tile.shape, np.nan)
    expected = np.block([[tile, gap], [gap, tile]])

    run("denoise x.tif y.npy --sigma 0")
    assert_array_equal(np.load("y.npy"), expected)
    run("denoise x.tif y.tif --sigma 0")
    marked = np.where(np.isnan(expected), float(no_data), expected).astype(dtype)
    assert_array_equal(imagecodecs.tiff_decode(Path("y.tif").read_bytes()), marked)
    assert not run.warnings


def test_a_page_whose_only_tile_is_absent(run):
    tifffile.imwrite("x.tif", np.ones((16, 16), "u1"), tile=(16, 16), extratags=[(42113, "s", 0, "7", True)])
    overwrite("x.tif", TileOffsets=0, TileByteCounts=0)
    run("denoise x.tif y.tif --sigma 0")
    assert_array_equal(imagecodecs.tiff_decode(Path("y.tif").read_bytes()), np.full((16, 16), 7))


def test_lerc_is_refused_only_if_it_masks_gaps(run, rng):
    x = picture(rng, np.float32)[:64, :64].copy()
    options = {"shape": x.shape, "dtype": x.dtype, "tile": x.shape, "compression": "lerc"}
    tifffile.imwrite("x.tif", iter([imagecodecs.lerc_encode(x)]), **options)
    run("denoise x.tif y.npy --sigma 0")
    assert_array_equal(np.load("y.npy"), x)
    tifffile.imwrite("x.tif", iter([imagecodecs.lerc_encode(x, masks=x > 0.5)]), **options)
    assert "LERC compression with a mask" in run.fails("denoise x.tif x.tif")


def test_variants_that_tifffile_would_misread_are_named(run, rng):
    bands = picture(rng, np.uint8, (), (3,))
    stream = imagecodecs.jpeg8_encode(bands, colorspace="rgb", outcolorspace="rgb")
    options = {"shape": bands.shape, "dtype": "u1", "photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite("bands.tif", iter([stream]), compression="jpeg", **options)
    assert "three interleaved MINISBLACK bands in JPEG" in run.fails("denoise bands.tif y.tif")

    tifffile.imwrite("wide.tif", bands.reshape(64, -1), metadata=None)
    overwrite("wide.tif", ImageWidth=80, BitsPerSample=24)
    assert "24-bit UINT samples" in run.fails("denoise wide.tif y.tif")

    tifffile.imwrite("predicted.tif", bands, compression="packbits", predictor=True)  # libtiff ignores the predictor
    assert "a predictor on 8-bit" in run.fails("denoise predicted.tif y.tif")


def test_missing_strips_and_a_loop_of_pages_are_damage(run, rng):
    tifffile.imwrite("x.tif", picture(rng, np.uint8), compression="zlib", rowsperstrip=16)
    overwrite("x.tif", RowsPerStrip=16, ImageLength=80)
    assert "damaged" in run.fails("denoise x.tif y.npy")

    tifffile.imwrite("x.tif", np.ones((150, 8, 8), "u1"), metadata=None)
    with tifffile.TiffFile("x.tif") as file, open("x.tif", "r+b") as raw:
        raw.seek(file.pages.next_page_offset)
        raw.write(struct.pack("<I", file.pages[0].offset))
    assert "loop" in run.fails("denoise x.tif y.npy")


def test_tags_keep_their_bytes(run, rng):
    others = [(286, "2I", 1, (3, 2), True), (269, "s", 0, "  padded \n", True)]
    tifffile.imwrite("x.tif", picture(rng, np.uint8), extratags=others, description="first")  # the shape is a second
    run("denoise x.tif y.tif --dtype uint16")
    assert b"  padded \n\0" in Path("y.tif").read_bytes()
    assert set(tags("x.tif")[0]) - set(tags("y.tif")[0]) == {(258, "8")}


def test_a_tag_that_cannot_be_copied_gets_a_warning(run, rng):
    tifffile.imwrite("x.tif", picture(rng, np.uint8), extratags=[(65000, "I", 1, 10**9, True)], compression="zlib")
    whole = Path("x.tif").read_bytes()
    for code, field_type in (65000, 99), (34665, 4):  # an unknown type, and a pointer to Exif that dangles
        Path("x.tif").write_bytes(whole.replace(struct.pack("<HH", 65000, 4), struct.pack("<HH", code, field_type)))
        run("denoise x.tif y.tif")
        assert f"TiffTag {code}" in run.warnings


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_what_a_mask_hides_is_a_gap(run, rng, planarconfig):
    axis = 2 if planarconfig == "contig" else 0
    x = picture(rng, np.uint8, (), (3,))
    is_shown = np.ones((64, 80), bool)
    is_shown[:20, :50] = False
    x[~is_shown] = 7
    expected = nm.denoise(np.where(is_shown[..., None], x, np.float32("nan")), channel_axis=2)
    tifffile.imwrite("x.tif", np.moveaxis(x, 2, axis), photometric="rgb", planarconfig=planarconfig, metadata=None)
    tifffile.imwrite("x.tif", is_shown, photometric="mask", subfiletype=4, metadata=None, append=True)

    run("denoise x.tif y.npy")
    assert_allclose(np.moveaxis(np.load("y.npy"), axis, 2), expected, atol=1e-2)
    run("denoise x.tif y.tif")
    assert_allclose(Image.open("y.tif"), np.nan_to_num(expected, nan=7).clip(0, 255), atol=0.51)


@pytest.mark.parametrize("compression", ["zstd", "lzma", "png", "webp", "jpeg2000", "jpegxl", "jpegxr", "lerc"])
def test_further_compressions(run, rng, compression):
    x = picture(rng, np.uint8, (), (3,))
    tifffile.imwrite("x.tif", x, compression=compression, tile=(32, 32))
    run("denoise x.tif y.tif --sigma 0")
    assert_array_equal(imagecodecs.tiff_decode(Path("y.tif").read_bytes()), x)


@pytest.mark.parametrize("ending", [".msk", ".aux.xml"])
def test_gaps_in_a_side_file_are_not_taken_for_data(run, rng, ending):
    tifffile.imwrite("in.tif", rng.normal(size=(32, 32)))
    Path("in.tif.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    run("denoise in.tif out.tif")
    Path("in.tif" + ending).write_text("<PAMRasterBand><NoDataValue>0</NoDataValue></PAMRasterBand>")
    assert f"gaps in in.tif{ending}" in run.fails("denoise in.tif out.tif")
