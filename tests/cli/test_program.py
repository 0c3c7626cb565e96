"""What every command shares: one-line errors, and output that is whole or absent."""

import errno
import gc
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import fastnmm as nm
from fastnmm._cli import drafts, main, streaming
from tests.cli.samples import PICTURE, picture


def test_bad_input_gets_one_line_and_changes_nothing(run, tmp_path):
    np.save("z.npy", [1.0, 2.0])
    np.save("out.npy", [7.0])
    np.save("nan.npy", [1.0, np.nan])
    np.save("objects.npy", np.array([{}]))
    np.save("complex.npy", [1j, 2])
    np.save("rgb.npy", np.ones((9, 9, 3)))
    zarr.open_group("group.zarr").create_array("inner", data=np.ones(3))
    zarr.create_array("unsigned.zarr", data=np.ones(3, "i1"), attributes={"_Unsigned": "true"})
    (tmp_path / "cut.npy").write_bytes((tmp_path / "z.npy").read_bytes()[:-3])
    texts = [f"text.{suffix}" for suffix in ("npy", "tif", "png", "jpg", "wav", "flac")]
    for name in texts:
        (tmp_path / name).write_text("1, 2, 3\n" * 20)
    for line, message in {
        "shrink z.npy out.npy": "--sigma --estimate-sigma",
        "shrink z.npy out.npy --sigma -1": "sigma must",
        "shrink z.npy out.npy --sigma 1 --axis 3": "axis 3",
        "shrink z.npy out.npy --sigma 1 --workers 0": "workers",
        "shrink z.npy out.csv --sigma 1": ".npy, .zarr",
        "shrink z.npy nowhere/out.npy --sigma 1": "no folder",
        "shrink z.npy group.zarr --sigma 1": "will not replace",
        "shrink group.zarr out.npy --sigma 1": "inner",
        "shrink unsigned.zarr out.npy --sigma 1": "_Unsigned",
        "shrink absent.npy out.npy --sigma 1": "No such file",
        "shrink nan.npy out.npy --sigma 1": "index 1",
        "shrink cut.npy out.npy --sigma 1": "truncated",
        "shrink objects.npy out.npy --sigma 1": "objects",
        "maxima 2.5": "whole number",
        "denoise z.gif out.npy": ".tif",
        "shrink complex.npy out.npy --sigma 1": "complex",
        "denoise complex.npy out.npy --dtype float32": "only one is complex",
        "denoise rgb.npy out.npy": "--channel-axis 2 if it holds channels, --axes 0 1",
        "denoise rgb.npy out.png --channel-axis 2": "--dtype",
        "denoise z.npy out.wav": "sample rate",
        "denoise z.npy out.tif": "not a picture",
        "denoise nan.npy out.npy --dtype uint8": "gaps",
        "denoise text.png out.npy --plot text.png": "--plot",
        "denoise z.npy out.npy --sigma 1 --noise-sample z.npy": "not allowed with",
        **{f"denoise {name} out.npy": f"cannot read {name}" for name in texts},
    }.items():
        assert message in run.fails(line)


def test_a_missing_extra_is_named(run, monkeypatch):
    tifffile.imwrite("x.tif", PICTURE)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert "'io' extra" in run.fails("denoise x.tif y.npy")


def test_the_program_starts_without_any_extra():
    extras = ["tifffile", "imagecodecs", "PIL", "soundfile", "zarr", "dask", "matplotlib", "pyarrow"]
    code = f"import sys, fastnmm._cli; print(sys.modules.keys() & {extras})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("target", ["out.npy", "out.zarr", "out.tif", "out.png"])
@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt(), "interrupted"), (OSError(errno.ENOSPC, "No space left"), "No space")]
)
def test_a_failure_while_writing_keeps_the_earlier_output(run, rng, monkeypatch, target, error, message):
    np.save("x.npy", picture(rng, np.uint8))
    run(f"denoise x.npy {target}")
    really = streaming.store

    def failing(*arguments):
        really(*arguments)
        raise error

    monkeypatch.setattr(streaming, "store", failing)
    assert message in run.fails(f"denoise x.npy {target} --sigma 3")


def test_a_full_disk_leaves_no_part_of_a_zarr_array(run, rng, monkeypatch):
    zarr.create_array("x.zarr", data=picture(rng, np.float32), chunks=(4, 4))
    really = zarr.storage.LocalStore.set

    async def failing(store, key, value):
        if key == "c/0/1":
            raise OSError(errno.ENOSPC, "No space left")
        await really(store, key, value)

    monkeypatch.setattr(zarr.storage.LocalStore, "set", failing)
    assert "No space" in run.fails("denoise x.zarr x.zarr")
    zarr.open("x.zarr")[...]  # by now any writes that were left running would have brought the draft back
    assert os.listdir() == ["x.zarr"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "line",
    [
        "shrink x.npy x.npy --sigma 1",
        "shrink x.npy y.zarr --estimate-sigma",
        "shrink x.zarr x.npy --sigma 1",
        "denoise x.npy x.npy --plot plot.png",
        "denoise x.npy x.npy --dtype float16",
        "denoise x.zarr x.tif",
        "denoise x.tif x.tif",
    ],
)
def test_nothing_is_mapped_or_open_at_the_rename(run, rng, tmp_path, monkeypatch, line):
    """Windows refuses to rename such a file."""
    x = picture(rng, np.float64)
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x)
    tifffile.imwrite("x.tif", x)
    really = drafts._publish
    in_use = []

    def publish(draft, target):
        in_use.append(Path("/proc/self/maps").read_text())
        in_use.extend(os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        really(draft, target)

    monkeypatch.setattr(drafts, "_publish", publish)
    gc.disable()
    try:
        run(line)
    finally:
        gc.enable()
    assert in_use
    assert str(tmp_path) not in "".join(in_use)


def test_maxima(run, capsys):
    figures = run("maxima 1e4 --size 2 --seed 3 --absolute")
    assert figures["maxima"] == nm.gaussian_max(1e4, size=2, rng=3, absolute=True).tolist()
    assert (figures["mean"], figures["bound"]) == (nm.max_distribution(1e4, absolute=True).mean(), nm.max_bound(2e4))
    assert main(["maxima", "1000", "--size", "20"]) == 0
    assert "mean       3.241436\nbound      3.716922" in capsys.readouterr().out


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("rest", ["loop.png", "y.npy --plot loop.png", "loop.png/y.npy"])
def test_a_loop_of_links_is_named(run, rng, rest):
    np.save("x.npy", picture(rng, np.uint8))
    os.symlink("loop.png", "other.png")
    os.symlink("other.png", "loop.png")
    assert os.strerror(errno.ELOOP) in run.fails(f"denoise x.npy {rest}")


def test_no_folder_is_made_if_every_input_fails(run):
    Path("x.png").write_text("damaged")
    assert main(["denoise", "x.png", "out/"]) == 1
    assert os.listdir() == ["x.png"]


def test_a_warning_is_one_line_and_in_a_folder_names_its_file(run, rng, monkeypatch):
    really = streaming.store

    def warning(*arguments):
        for _ in range(2):
            warnings.warn("two\nlines", stacklevel=1)
        really(*arguments)

    monkeypatch.setattr(streaming, "store", warning)
    for name in "a.npy", "b.npy":
        np.save(name, picture(rng, np.uint8))
    run("denoise a.npy y.npy")
    assert run.warnings == "fastnmm: warning: two lines\n"
    run("denoise a.npy b.npy out")
    assert run.warnings == "fastnmm: a.npy: warning: two lines\nfastnmm: b.npy: warning: two lines\n"
