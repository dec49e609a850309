"""Parquet and Arrow files, a batch of rows at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from bilm_jax.errors import BilmError
from bilm_jax.text.reading.table import SAMPLE_RECORDS, Origin, Record, Table


class ArrowTable(Table):
    """Decodes only the columns that are asked for."""

    def __init__(self, origin: Origin, file: IO[bytes]) -> None:
        if not file.seekable():
            raise BilmError(f"{origin.name}: {origin.format} is read from a file, and not a pipe.")
        self._file = file
        super().__init__(origin, self.records(()))

    def records(self, columns: Sequence[str]) -> Iterator[Record]:
        numbers = itertools.count(1)
        try:
            for batch in self._batches(list(dict.fromkeys(columns)) or None):
                for start in range(0, len(batch), SAMPLE_RECORDS):
                    for fields in batch.slice(start, SAMPLE_RECORDS).to_pylist():
                        yield Record(next(numbers), fields)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise BilmError(
                f"{self.name} cannot be read as {self.format}; it may be cut short or damaged: "
                f"{error}"
            ) from None

    def _batches(self, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        if self.format == "parquet":
            # With a buffer, not even one group of rows is held whole.
            file = parquet.ParquetFile(
                self._file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            return file.iter_batches(SAMPLE_RECORDS, columns=columns, use_threads=False)
        self._file.seek(0)
        is_stream = self._file.read(6) != b"ARROW1"  # as `datasets` saves them
        self._file.seek(0)
        if is_stream:
            batches = pa.ipc.open_stream(self._file)
        else:
            file = pa.ipc.open_file(self._file)
            batches = map(file.get_batch, range(file.num_record_batches))
        return (batch.select(columns or batch.column_names) for batch in batches)
