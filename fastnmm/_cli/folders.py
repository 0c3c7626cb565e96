"""Running a command on several files, with their results in one folder."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from fastnmm._cli import errors, formats, report
from fastnmm._cli.formats import zarr
from fastnmm._cli.report import Figures


def is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not zarr.is_node(path)


def _files_in(inputs: Sequence[Path]) -> list[Path]:
    """Return the inputs, with each folder replaced by the files in it that we know."""
    files = []
    for path in inputs:
        if not is_plain_folder(path):
            files.append(path)
            continue
        visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        known = [entry for entry in visible if formats.suffix_of(entry) in formats.FORMATS]
        if not known:
            raise ValueError(f"the folder {path} has no file that ends in one of {', '.join(formats.FORMATS)}")
        files += known
    return files


def _outputs_in(folder: Path, inputs: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Return each input with its output. Names that differ only in case are one name on many disks."""
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in formats.FORMATS):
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


def run_each(
    job: Callable[[Path, Path], Figures], inputs: Sequence[Path], folder: Path, *, progress: bool, print_lines: bool
) -> Figures:
    """Run a job on each file, and return a summary. A file that fails is reported, and the rest go on."""
    jobs = _outputs_in(folder, _files_in(inputs))
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    results = []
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
    summary: Figures = {"written": len(results) - failed, "failed": failed}
    if not print_lines:
        summary["files"] = results
    return summary
