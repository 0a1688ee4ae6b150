"""The documents of `--data`, for the commands that go through them in Python."""

import argparse
from collections.abc import Iterator

from seqio_vocabs.cli import flags, terminal
from seqio_vocabs.core.errors import DataError

_BATCH_BYTES = 1 << 20
_BATCH_DOCUMENTS = 4096


def read_batches(args: argparse.Namespace, learns: bool = False) -> Iterator[list[str]]:
    """All documents, in order. Shows a progress bar on a terminal, and says how many records were skipped.

    A command that `learns` from them gets only the train split of a folder that has several.
    """
    import tqdm

    from seqio_vocabs.sources.files import Files, patterns_by_split
    from seqio_vocabs.sources.part import ReadOptions
    from seqio_vocabs.sources.selection import Selection
    from seqio_vocabs.sources.streams import compression_of

    options = ReadOptions(**flags.given(args, "format delimiter quoted skip_bad_records subset all_files"))
    selection = Selection({args.field or "text": "text"})
    patterns = patterns_by_split(args.data, options)
    source = Files(patterns, selection, options)
    splits = ["train"] if learns and "train" in patterns else list(patterns)
    files = [file for split in splits for file in source.list_parts(split)]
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
