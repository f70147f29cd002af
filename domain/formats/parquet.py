"""Reads the rows of a Parquet file."""

import io
from collections.abc import Iterator
from typing import Any

from domain.errors import InvalidInput, first_line

PARQUET_SIGNATURE = b"PAR1"
MAX_UNPACKED_BYTES = 2 * 10**9
BATCH_ROWS = 64  # Few, so that a file is refused before much more than the maximum is unpacked.


def parquet_rows(content: bytes, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place, such as "row 2"."""
    import pyarrow  # Slow to import.
    import pyarrow.parquet

    number = unpacked = 0
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(sum(group.total_byte_size for group in groups), name)
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            unpacked += batch.nbytes  # A dictionary's values count once in the metadata.
            _check_size(unpacked, name)
            for row in batch.to_pylist():
                number += 1
                row.pop("__index_level_0__", None)  # pandas' index
                yield f"row {number}", {key: _decoded(value) for key, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(
            f"{name} is a damaged Parquet file ({first_line(error)})", "Download or write it again."
        ) from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InvalidInput(
            f"{name} unpacks to more than {MAX_UNPACKED_BYTES / 1e9:g} GB.", "Split it."
        )


def _decoded(value: Any) -> Any:
    """Some writers store text as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
