"""What kind of table a file's name stands for."""

from pathlib import Path
from typing import NamedTuple

from fastnmm._cli.errors import Unsupported


class Kind(NamedTuple):
    format: str  # "csv", "tsv" or "parquet"
    gzipped: bool = False


KINDS = {
    ".csv": Kind("csv"),
    ".tsv": Kind("tsv"),
    ".txt": Kind("tsv"),  # as spreadsheets name it
    ".csv.gz": Kind("csv", gzipped=True),
    ".tsv.gz": Kind("tsv", gzipped=True),
    ".txt.gz": Kind("tsv", gzipped=True),
    ".parquet": Kind("parquet"),
}


def kind_of(path: Path) -> Kind:
    for ending, kind in KINDS.items():
        if path.name.lower().endswith(ending):
            return kind
    raise Unsupported(f"{path} is not a table that can be read or written: its name must end in {', '.join(KINDS)}")
