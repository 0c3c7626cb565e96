"""Denoise signals, images or volumes."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from fastnmm._cli import errors, formats, report
from fastnmm._cli.denoising import DenoiseFlags, denoise_file, read_noise_sample
from fastnmm._cli.formats import FORMATS, zarr
from fastnmm._cli.formats.recording import Encoding
from fastnmm._cli.report import Report
from fastnmm._cli.streaming import Execution
from fastnmm._denoise.denoiser import METHODS, NOISES
from fastnmm._engine import gpu

INTEGERS = "uint8", "int8", "uint16", "int16", "int24", "uint32", "int32", "uint64", "int64"
DTYPES = *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"


def sigmas(text: str) -> list[float]:
    """Return the numbers that follow --sigma, which the program has joined with commas."""
    return [float(word) for word in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="IN", help=f"one of {', '.join(FORMATS)}, or a folder of them")
    add("output", metavar="OUT", help="its suffix gives its format; for several inputs, a folder")
    add("--noise", choices=NOISES, default=NOISES[0], help="the kind of noise (default: %(default)s)")
    known_noise = parser.add_mutually_exclusive_group()
    known_noise.add_argument(
        "--sigma",
        type=sigmas,
        metavar="S [S ...]",
        help="the noise in stored units: one value, or one for each channel or signal (default: estimated)",
    )
    known_noise.add_argument(
        "--noise-sample", type=Path, metavar="FILE", help="noise alone, such as a dark frame or a stretch of silence"
    )
    add("--axes", nargs="+", metavar="A", help="the axes to transform, by number or name (default: as the file says)")
    add("--channel-axis", metavar="A", help="the axis of channels, by number or name (default: as the file says)")
    add("--method", choices=METHODS, default=METHODS[0], help="(default: %(default)s)")
    add("--dtype", choices=DTYPES, metavar="D", help="round and clip to this (default: the input's, if that will do)")
    add("--device", metavar="D", help="cpu, cuda, or a numbered GPU such as cuda:1 (default: cpu)")
    add("--plot", type=Path, metavar="PNG", help="draw the input, the result and what was removed")


def run(options: argparse.Namespace) -> Report:
    inputs = options.inputs
    output = Path(options.output)
    to_folder = len(inputs) > 1 or _is_plain_folder(inputs[0]) or _names_a_folder(options.output)
    if options.plot and to_folder:
        raise ValueError("--plot draws one file, so OUT cannot be a folder")
    report.check_plot(options.plot, [*inputs, output, options.noise_sample])

    gpu.chosen(options.device)  # refused before any file is read
    sigma = options.sigma
    flags = DenoiseFlags(
        sigma=sigma[0] if sigma and len(sigma) == 1 else sigma,
        axes=options.axes,
        channel_axis=options.channel_axis,
        method=options.method,
        noise=options.noise,
        noise_sample=options.noise_sample and read_noise_sample(options.noise_sample),
        encoding=options.dtype and Encoding.named(options.dtype),
        plot=options.plot,
        device=options.device,
        execution=Execution(options.workers, options.progress),
    )
    job = functools.partial(denoise_file, flags)
    if to_folder:
        return _run_each(job, inputs, output, progress=options.progress, print_lines=not options.json)
    return job(inputs[0], output)


def _names_a_folder(output: str) -> bool:
    """Return whether OUT is a folder. A pattern may match a single file, and that too goes into it."""
    path = Path(output)
    return path.suffix.lower() not in FORMATS and (
        _is_plain_folder(path) or (output.endswith("/") and not path.exists())
    )


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not zarr.is_node(path)


def _files_in(inputs: Sequence[Path]) -> list[Path]:
    """Return the inputs, with each folder replaced by the files in it that we know."""
    files = []
    for path in inputs:
        if not _is_plain_folder(path):
            files.append(path)
            continue
        visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        known = [entry for entry in visible if formats.suffix_of(entry) in FORMATS]
        if not known:
            raise ValueError(f"the folder {path} has no file that ends in one of {', '.join(FORMATS)}")
        files += known
    return files


def _outputs_in(folder: Path, inputs: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Return each input with its output. Names that differ only in case are one name on many disks."""
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in FORMATS):
        raise ValueError(f"with several inputs OUT must be a folder, and {folder} is the name of a file")
    if zarr.is_node(folder) and not zarr.is_group(folder):
        raise ValueError(f"with several inputs OUT must be a folder, and {folder} is a Zarr array")

    jobs: dict[str, tuple[Path, Path]] = {}
    for path in inputs:
        output = folder / path.name
        if zarr.is_node(path) and formats.suffix_of(output) != ".zarr":  # it comes out of a group
            output = folder / f"{path.name}.zarr"
        name = output.name.casefold()
        if name in jobs:
            raise ValueError(f"{jobs[name][0]} and {path} would both be written to {output}; run them separately")
        jobs[name] = path, output
    return list(jobs.values())


def _run_each(
    job: Callable[[Path, Path], Report], inputs: Sequence[Path], folder: Path, *, progress: bool, print_lines: bool
) -> Report:
    """Run a job on each file, and return a summary. A file that fails is reported, and the rest go on."""
    jobs = _outputs_in(folder, _files_in(inputs))
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    results: list[Report] = []
    for path, output in tqdm(jobs, unit=" files", leave=False, disable=not progress):
        try:
            with errors.printing_warnings(f"{path}: "):
                figures = job(path, output)
        except Exception as error:  # even one that we did not foresee must not stop a night's work
            results.append({"input": str(path), "error": errors.one_line(error)})
            tqdm.write(f"fastnmm: {path}: {errors.one_line(error)}", sys.stderr)
            continue
        results.append({"input": str(path), "output": str(output)} | figures)
        if print_lines:
            tqdm.write(f"{path}: {report.as_line(figures)}")

    failed = sum("error" in result for result in results)
    if is_new and failed == len(results):
        folder.rmdir()
    summary: Report = {"written": len(results) - failed, "failed": failed}
    if not print_lines:
        summary["files"] = results
    return summary
