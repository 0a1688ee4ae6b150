"""The documents of `--data`, for the commands that go through them in Python."""

import argparse
from collections.abc import Iterator

from seqio_vocabs.cli import terminal
from seqio_vocabs.errors import DataError

_BATCH_BYTES = 1 << 20
_BATCH_DOCUMENTS = 4096


def read_batches(args: argparse.Namespace) -> Iterator[list[str]]:
    """All documents, in order. Shows a progress bar on a terminal, and says how many records were skipped."""
    import tqdm

    from seqio_vocabs.data.readers import Reading
    from seqio_vocabs.data.sources import FileSource
    from seqio_vocabs.data.streams import compression_of

    reading = Reading({args.field or "text": "text"}, args.delimiter, args.quoted is not False)
    source = FileSource({"all": args.data}, reading, args.format, bool(args.skip_bad_records))
    files = source.files("all")
    is_packed = any(compression_of(file.path) or file.format == "parquet" for file in files)
    total = None if is_packed else sum(file.size for file in files)
    batch: list[str] = []
    size = count = 0
    with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for file in files:
            for (text,) in source.records(file):
                batch.append(text.decode())
                size, count = size + len(text), count + 1
                if size >= _BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                    yield batch
                    progress.update(size)
                    batch, size = [], 0
        if batch:
            yield batch
    if source.skipped:
        terminal.tell(f"Skipped {len(source.skipped):,} bad records.")
    if not count:
        raise DataError(f"{', '.join(args.data)} holds no record that can be used. Check the files.")
