"""The documents of `--data`, for the commands that go through them in Python."""

import argparse
from collections.abc import Iterator

from seqio_vocabs.cli import terminal
from seqio_vocabs.core.errors import DataError

_BATCH_BYTES = 1 << 20
_BATCH_DOCUMENTS = 4096


def read_batches(args: argparse.Namespace) -> Iterator[list[str]]:
    """All documents, in order. Shows a progress bar on a terminal, and says how many records were skipped."""
    import tqdm

    from seqio_vocabs.sources.files import Files
    from seqio_vocabs.sources.part import ReadOptions
    from seqio_vocabs.sources.selection import Selection
    from seqio_vocabs.sources.streams import compression_of

    options = ReadOptions(args.format, args.delimiter, args.quoted is not False, bool(args.skip_bad_records))
    source = Files({"all": args.data}, Selection({args.field or "text": "text"}), options)
    files = source.list_parts("all")
    is_packed = any(compression_of(file.path) or file.format == "parquet" for file in files)
    total = None if is_packed else sum(file.size for file in files)
    batch: list[str] = []
    size = count = 0
    with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for file in files:
            for (text,) in source.rows(file, source.tally):
                batch.append(text.decode())
                size, count = size + len(text), count + 1
                if size >= _BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                    yield batch
                    progress.update(size)
                    batch, size = [], 0
        if batch:
            yield batch
    if source.tally.skipped:
        terminal.tell(f"Skipped {len(source.tally.skipped):,} bad records.")
    if not count:
        raise DataError(f"{', '.join(args.data)} holds no record that can be used.", "Check the files.")
