"""Tables in text and Parquet: read columns of numbers, and write the table again with more columns.

Importing this package imports PyArrow, so a command does so only when it runs.
"""

from collections.abc import Sequence
from pathlib import Path

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.tables.numbers import read_numbers
from fastnmm._cli.tables.parquet import open_parquet, write_parquet
from fastnmm._cli.tables.table import Table, ending, is_parquet
from fastnmm._cli.tables.text_reading import open_text
from fastnmm._cli.tables.text_writing import write_text

__all__ = ["Table", "is_parquet", "open_table", "read_numbers", "require_writable", "write_parquet", "write_text"]


def open_table(path: Path, wanted: Sequence[str], encoding: str, scratch: Path) -> Table:
    """Return the table in a file, which is text unless it is named as Parquet."""
    if path.is_dir():
        raise Unsupported(f"{path} is a folder: join its parts in one file, as pandas' read_parquet and to_parquet do")
    return open_parquet(path) if is_parquet(path) else open_text(path, wanted, encoding, scratch)


def require_writable(path: Path, source: Path) -> None:
    """Refuse a name that promises another kind of file than would be written."""
    is_text = ending(path) in {".csv", ".tsv", ".txt", ending(source)} - {".parquet"}
    if path.suffix.lower() == ".bgz" or not (is_text or is_parquet(path)):
        raise Unsupported(
            f"{path} must end in .csv, .tsv, .txt or as IN does, perhaps with .gz (not .bgz), or .parquet"
        )
