"""Prints a Task's model batches as tokens, and what its examples are like."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.cli import terminal
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.pipeline.converters import DecoderFeatureConverter, EncDecFeatureConverter
from seqio_vocabs.pipeline.task import BatchedTask

_SENTINEL, _SPECIAL, _FAINT = "1;30;43", "1;37;45", "2"
_TEXT = ("30;106", "30;107")
_BINS = 8
_BAR_WIDTH = 40


class BatchReport:
    def __init__(
        self,
        task: seqio.Task | seqio.Mixture,
        lengths: Mapping[str, int],
        split: str,
        limit: int,
        pack: bool,
        decoder_only: bool,
        **options: Any,
    ) -> None:
        """Reads the first `limit` examples, once. `options` are those of `get_dataset`."""
        self._task, self._lengths, self._limit = task, lengths, limit
        if any(task.output_features[name].rank != 1 for name in lengths):
            raise DataError(
                f"{task.name} has a list of texts in each example, which no model batch holds.", "Join them."
            )
        self._vocabularies = {
            side: task.output_features[name].vocabulary
            for side, name in (("encoder", "inputs"), ("decoder", "targets"))
            if name in lengths and not (decoder_only and side == "encoder")
        }
        examples = task.get_dataset(lengths, split=split, num_epochs=1, **options).take(limit).cache()
        sizes = examples.map(lambda example: {name: tf.size(example[name]) for name in lengths})
        batches = list(sizes.batch(limit).as_numpy_iterator())
        if not batches:
            raise DataError(f"{task.name} gives no example for the split {split!r}.", "Check its data.")
        self._sizes = batches[0]
        converter = EncDecFeatureConverter if "encoder" in self._vocabularies else DecoderFeatureConverter
        self._rows = converter(pack=pack, pad_id=-1)(examples, lengths)

    def print_batches(self, count: int, batch_size: int) -> None:
        for number, batch in enumerate(self._rows.batch(batch_size).take(count).as_numpy_iterator(), 1):
            print(f"Batch {number}")
            terminal.print_table((f"  {name}", f"{x.dtype}{list(x.shape)}") for name, x in sorted(batch.items()))
            for row in range(len(batch["decoder_target_tokens"])):
                for side, vocabulary in self._vocabularies.items():
                    name = "encoder_input_tokens" if side == "encoder" else "decoder_target_tokens"
                    ids = batch[name][row]
                    weights = batch["decoder_loss_weights"][row] if side == "decoder" else np.ones_like(ids)
                    print(terminal.styled(f"\nRow {row + 1}, {name}", "1"))
                    _print_wrapped(_tokens(vocabulary, ids.tolist(), weights.tolist()))
            print()

    def print_statistics(self) -> None:
        count = len(self._sizes["targets"])
        rows = int(self._rows.reduce(0, lambda total, _: total + 1))
        print(f"{'The first' if count == self._limit else 'All'} {count:,} examples fill {rows:,} rows.")
        features = {name: (self._sizes[name], length) for name, length in self._lengths.items()}
        if len(features) > len(self._vocabularies):
            features = {"inputs and targets": (sum(self._sizes.values()), sum(self._lengths.values()))}
        for name, (sizes, length) in features.items():
            padding = 1 - sizes.sum() / (rows * length)
            print(f"\n{name}: {sizes.mean():.1f} tokens on average; {padding:.1%} of each row of {length} is padding")
            step = -(-length // _BINS)
            counts = np.bincount(np.maximum(sizes - 1, 0) // step, minlength=-(-length // step)).tolist()
            terminal.print_table(
                (f"  up to {min((bin + 1) * step, length)}", n, "#" * -(-n * _BAR_WIDTH // max(counts)))
                for bin, n in enumerate(counts)
            )
        tasks = [task for task in seqio.get_subtasks(self._task) if isinstance(task, BatchedTask)]
        if tasks:
            examples, tokens = (sum(task.counts()[f"truncated_{x}"] for task in tasks) for x in ("examples", "tokens"))
            # The Tasks of a Mixture may read the same files.
            skipped = len({place for task in tasks for place in task.recipe.source.tally.skipped})
            print(f"\nSo far: {examples:,} examples truncated by {tokens:,} tokens, {skipped:,} records skipped.")


def _tokens(vocabulary: Any, ids: list[int], weights: list[int]) -> Iterator[tuple[str, str]]:
    """Each token's text and style. Special ones are also set in ⟦ ⟧, since there may be no colour."""
    spell = getattr(vocabulary, "id_to_token", lambda id: vocabulary.decode([id]))
    sentinels = {spell(id) for id in ids if id >= 0 and str(spell(id)).lstrip("▁").startswith("<extra_id_")}
    special = {vocabulary.eos_id, vocabulary.unk_id, getattr(vocabulary, "bos_id", None)}
    if hasattr(vocabulary, "as_tokenizer"):
        special |= {token.id for token in vocabulary.as_tokenizer().spec.added if token.special}
    shades = itertools.cycle(_TEXT)
    tokens = [(id, weight) for id, weight in zip(ids, weights, strict=True) if id >= 0]
    for weight, run in itertools.groupby(tokens, lambda token: token[1]):
        if not weight:
            yield "⟦no loss:", _FAINT
        for id, _ in run:
            text = terminal.visible(str(spell(id)))
            if spell(id) in sentinels or id in special:
                yield f"⟦{text.lstrip('▁')}⟧", _SENTINEL if spell(id) in sentinels else _SPECIAL
            else:
                yield text, next(shades) if weight else _FAINT
        if not weight:
            yield "⟧", _FAINT
    if len(tokens) < len(ids):
        yield f"⟦padding × {len(ids) - len(tokens)}⟧", _FAINT


def _print_wrapped(tokens: Iterator[tuple[str, str]]) -> None:
    gap = "" if terminal.has_colour() else " "
    room = left = shutil.get_terminal_size().columns
    line: list[str] = []
    for text, style in tokens:
        if line and terminal.width(text) > left:
            print(gap.join(line))
            line, left = [], room
        line.append(terminal.styled(text, style))
        left -= terminal.width(text) + len(gap)
    print(gap.join(line))
