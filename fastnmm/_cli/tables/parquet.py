"""Parquet files."""

import glob
from pathlib import Path

from fastnmm._cli.errors import Unsupported, decoding
from fastnmm._cli.tables.database import Database, literal
from fastnmm._cli.tables.table import Table, column, require_narrow

MOST_DECIMAL_DIGITS = 38  # DuckDB reads a longer decimal as a float
ARROW_SCHEMA = b"ARROW:schema"  # it lists the columns, so it is wrong once there are more


def open_parquet(database: Database, path: Path) -> Table:
    # DuckDB would take a name with * or [ for a pattern, and a folder named a=b for a column.
    file = literal(glob.escape(str(path.resolve())))
    reader = f"read_parquet({file}, hive_partitioning = false)"

    with decoding(path, "Parquet"):
        described = database.execute(f"DESCRIBE FROM {reader}").fetchall()
        metadata = database.execute(f"SELECT key, value FROM parquet_kv_metadata({file})").fetchall()
        too_long = database.execute(
            f"SELECT name FROM parquet_schema({file}) WHERE converted_type = 'DECIMAL' AND precision > ?",
            [MOST_DECIMAL_DIGITS],
        ).fetchall()
    require_narrow(path, len(described))
    if too_long:
        raise Unsupported(
            f"{path}, column {too_long[0][0]!r}: decimals of over {MOST_DECIMAL_DIGITS} digits would be rounded; "
            "store them as text"
        )

    columns = ", ".join(map(column, range(len(described))))
    return Table(
        path=path,
        database=database,
        rows=f"(FROM {reader} AS stored({columns}))",
        names=[name for name, *_ in described],
        types=[column_type for _, column_type, *_ in described],
        place=lambda row: f"row {row + 1}",
        metadata={key.decode(): value for key, value in metadata if key != ARROW_SCHEMA},
    )
