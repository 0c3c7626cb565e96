"""Parquet files. PyArrow keeps the schema; what pandas and Spark store about the columns must take in the new ones."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastnmm._cli.errors import Unsupported, decoding
from fastnmm._cli.tables.table import Table, is_parquet, require_narrow
from fastnmm._types import Estimate

BATCH_BYTES = 2**25  # roughly, in memory
CELL_BYTES = 16  # in memory, beside what a cell takes in the file
READ_BYTES = 2**16  # at once, of each column
PANDAS = b"pandas"
SPARK = b"org.apache.spark.sql.parquet.row.metadata"
OUTDATED = (b"ARROW:schema", b"parquet.avro.schema", b"avro.schema")  # lists of the columns that readers can do without


def open_parquet(path: Path) -> Table:
    """Return the table in a Parquet file."""
    with decoding(path, "Parquet"):
        unit = _int96_unit(path)
        with pq.ParquetFile(path, coerce_int96_timestamp_unit=unit) as file:
            metadata = {key: value for key, value in (file.metadata.metadata or {}).items() if key not in OUTDATED}
            schema = file.schema_arrow.with_metadata(metadata)
    require_narrow(path, len(schema))

    def batches(column: int | None) -> Iterator[pa.RecordBatch]:
        with decoding(path, "Parquet"):
            yield from _batches(path, None if column is None else [schema.names[column]], unit)

    return Table(path, schema, batches, place=lambda row: f"row {row + 1}")


def _batches(path: Path, names: list[str] | None, int96_unit: str) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, buffer_size=READ_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit) as file:
        # PyArrow cannot make a batch of nested categories from two row groups.
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            row_bytes = group.total_byte_size // max(group.num_rows, 1) + CELL_BYTES * group.num_columns
            for batch in file.iter_batches(max(BATCH_BYTES // row_bytes, 1), [number], names):
                yield batch if names is None else batch.select(names)


def _int96_columns(path: Path) -> list[str]:
    """Return the names of the columns with times in the old form that Spark writes, at any depth."""
    with pq.ParquetFile(path) as file:
        leaves = [f"{leaf.path}." for leaf in file.schema if leaf.physical_type == "INT96"]
        return [name for name in file.schema_arrow.names if any(leaf.startswith(f"{name}.") for leaf in leaves)]


def _int96_unit(path: Path) -> str:
    """Return a unit that loses none of the INT96 times. In nanoseconds, those outside 1677 to 2262 wrap around."""
    names = _int96_columns(path)
    has_nanoseconds = has_far_years = False
    for coarse, fine in zip(_batches(path, names, "us"), _batches(path, names, "ns"), strict=True) if names else ():
        has_nanoseconds |= not coarse.cast(fine.schema, safe=False).equals(fine)
        try:
            coarse.cast(fine.schema)
        except pa.ArrowInvalid:
            has_far_years = True
    if has_nanoseconds and has_far_years:
        raise Unsupported(f"{path} has INT96 times with both nanoseconds and years outside 1677 to 2262: round them")
    return "ns" if has_nanoseconds else "us"


def write_parquet(table: Table, added: Mapping[str, Estimate], path: Path) -> None:
    """Write the table with the added columns after its own."""
    was_parquet = is_parquet(table.path)
    fields = list(table.schema) if was_parquet else [(name, pa.string()) for name in _distinct(table.schema.names)]
    metadata = dict(table.schema.metadata or {})
    names = list(added)
    if PANDAS in metadata:
        metadata[PANDAS], names = _for_pandas(json.loads(metadata[PANDAS]), names)
    if SPARK in metadata:  # Spark shows only the columns that are in its own list
        listed = json.loads(metadata[SPARK])
        listed["fields"] += [{"name": name, "type": "double", "nullable": True, "metadata": {}} for name in names]
        metadata[SPARK] = json.dumps(listed).encode()
    schema = pa.schema(fields + [(name, pa.float64()) for name in names], metadata)

    has_int96 = was_parquet and bool(_int96_columns(table.path))
    with pq.ParquetWriter(path, schema, use_deprecated_int96_timestamps=has_int96) as writer:
        for columns in table.batches_with(added):
            writer.write_batch(pa.record_batch(columns, schema))

    if was_parquet and (lost := _logical_types(table.path) - _logical_types(path)):
        raise Unsupported(
            f"{table.path} has a column of Parquet's {min(lost)} type, which PyArrow cannot write back"
            f"{' beside INT96 times' if min(lost) == 'Timestamp' else ''}: convert that column, or write text"
        )


def _logical_types(path: Path) -> set[str]:
    """Return the types that a file's columns are marked with. PyArrow shows those of groups only in print."""
    with pq.ParquetFile(path) as file:
        marks = re.findall(r" \((\w+)(?:\([^()]*\))?\)(?:;| \{)$", str(file.schema), re.MULTILINE)
    return set(marks) - {"Int"}  # plain integers need no mark


def _distinct(names: Sequence[str]) -> list[str]:
    """Return names that are not empty, and differ in more than case, as most readers of Parquet need."""
    taken: dict[str, str] = {}
    for number, given in enumerate(names):
        name = given or f"column{number}"
        while name.casefold() in taken:
            name += f"_{number}"
        taken[name.casefold()] = name
    return list(taken.values())


def _for_pandas(metadata: dict[str, Any], names: list[str]) -> tuple[bytes, list[str]]:
    """Return pandas' metadata with room for the new columns, and the names under which to store them.

    pandas stores each column's label as text, and casts each level of labels to one type. A level of numbers cannot
    hold the new names, so it becomes one of objects, and the metadata spells its numbers as numbers.
    """
    levels = metadata.get("column_indexes", [])
    is_numeric = [bool(re.fullmatch(r"(u?int|float)\d+", level["numpy_type"], re.IGNORECASE)) for level in levels]
    for level in levels:
        if level["pandas_type"] != "unicode":
            level.update(pandas_type="mixed", numpy_type="object", metadata=None)

    for column in metadata["columns"] if any(is_numeric) else ():
        if column["field_name"] not in metadata["index_columns"]:
            parts = ast.literal_eval(column["name"]) if len(levels) > 1 else [column["name"]]
            label = tuple(_number(part) if flag else part for part, flag in zip(parts, is_numeric, strict=True))
            column["name"] = repr(label) if len(levels) > 1 else label[0]

    if len(levels) > 1:
        names = [repr((name, *[""] * (len(levels) - 1))) for name in names]
    return json.dumps(metadata).encode(), names


def _number(label: Any) -> Any:
    """Return the number that a label spells, or else the label: an earlier run may have left a name among them."""
    try:
        return ast.literal_eval(label)
    except (ValueError, SyntaxError):
        return label
