"""Prints a model's rows as tokens."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from seqio_vocabs.cli import terminal

# What the converters are told to pad with, since any id may be a real token.
PADDING = -1
_SHOWN_INPUTS = 6
_SENTINEL, _SPECIAL, _FAINT = "1;30;43", "1;37;45", "2"
_TEXT = ("30;106", "30;107")


def print_shapes(batch: Mapping[str, np.ndarray]) -> None:
    terminal.print_table((f"  {name}", f"{x.dtype}{list(x.shape)}") for name, x in sorted(batch.items()))


def print_row(title: str, row: Mapping[str, np.ndarray], features: Mapping[str, Any]) -> None:
    """Prints one row as tokens. `features` are the Task's features."""
    for name in sorted(row, key=lambda name: (name != "encoder_input_tokens", name)):
        if name == "encoder_input_tokens":
            feature, weights = "inputs", np.ones_like(row[name])
        elif name.endswith("decoder_target_tokens"):
            side = name.removesuffix("decoder_target_tokens")
            feature, weights = side.rstrip("_") or "targets", row[f"{side}decoder_loss_weights"]
        else:
            continue
        print(terminal.styled(f"\n{title}, {name}", "1"))
        print_tokens(features[feature].vocabulary, row[name].tolist(), weights.tolist())
        if (inputs := row.get(name.replace("target", "input"))) is not None and feature != "inputs":
            # The inputs are the targets shifted by one place, so showing their start is enough.
            shown = [id for id in inputs[:_SHOWN_INPUTS].tolist() if id >= 0]
            tokens = _tokens(features[feature].vocabulary, shown, [1] * len(shown))
            _print_wrapped(itertools.chain([("The model's inputs begin: ", _FAINT)], tokens))


def print_tokens(vocabulary: Any, ids: list[int], weights: list[float]) -> None:
    _print_wrapped(_tokens(vocabulary, ids, weights))


def _tokens(vocabulary: Any, ids: list[int], weights: list[float]) -> Iterator[tuple[str, str]]:
    """Each token's text and style. Special ones are also set in ⟦ ⟧, since there may be no colour."""
    spell = getattr(vocabulary, "id_to_token", lambda id: vocabulary.decode([id]))
    sentinels = {spell(id) for id in ids if id >= 0 and str(spell(id)).lstrip("▁").startswith("<extra_id_")}
    special = {vocabulary.eos_id, vocabulary.unk_id, getattr(vocabulary, "bos_id", None)}
    if hasattr(vocabulary, "as_tokenizer"):
        special |= {token.id for token in vocabulary.as_tokenizer()._spec.added if token.special}
    shades = itertools.cycle(_TEXT)
    tokens = [(id, weight) for id, weight in zip(ids, weights, strict=True) if id >= 0]
    for weight, run in itertools.groupby(tokens, lambda token: token[1]):
        if weight != 1:
            yield f"⟦weight {weight:g}:" if weight else "⟦no loss:", _FAINT
        for id, _ in run:
            text = terminal.visible(str(spell(id)))
            if spell(id) in sentinels or id in special:
                yield f"⟦{text.lstrip('▁')}⟧", _SENTINEL if spell(id) in sentinels else _SPECIAL
            else:
                yield text, next(shades) if weight else _FAINT
        if weight != 1:
            yield "⟧", _FAINT
    if len(tokens) < len(ids):
        yield f"⟦padding × {len(ids) - len(tokens)}⟧", _FAINT


def _print_wrapped(tokens: Iterator[tuple[str, str]]) -> None:
    gap = "" if terminal.has_colour() else " "
    columns = left = shutil.get_terminal_size().columns
    line: list[str] = []
    for text, style in tokens:
        if line and terminal.width(text) > left:
            print(gap.join(line))
            line, left = [], columns
        line.append(terminal.styled(text, style))
        left -= terminal.width(text) + len(gap)
    print(gap.join(line))
