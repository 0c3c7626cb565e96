"""Tables in CSV, TSV and Parquet, through DuckDB: read columns of numbers, and write the table with more columns."""

from fastnmm._cli.tables.database import connect
from fastnmm._cli.tables.kinds import kind_of
from fastnmm._cli.tables.numbers import DECIMAL_MARKS, read_numbers
from fastnmm._cli.tables.parquet import open_parquet
from fastnmm._cli.tables.table import Table
from fastnmm._cli.tables.text import open_text
from fastnmm._cli.tables.writing import write

__all__ = ["DECIMAL_MARKS", "Table", "connect", "kind_of", "open_parquet", "open_text", "read_numbers", "write"]
