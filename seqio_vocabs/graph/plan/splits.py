"""Expresses every splitter as a regex and a way to treat its matches."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.once import once
from seqio_vocabs.core.spec import Pattern, Step
from seqio_vocabs.graph.plan.automaton import Automaton
from seqio_vocabs.graph.plan.syntax import Char, Choice, Node, Repeat, parse
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import CharSet

BEHAVIORS = ("Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous")
# These change the text and don't split it.
REWRITERS = ("Metaspace", "PrefixSpace")


@dataclasses.dataclass(frozen=True)
class SplitRule:
    automaton: Automaton
    behavior: str = "Isolated"
    invert: bool = False


@once
def compile_pattern(pattern: Pattern, source: str) -> Automaton:
    return Automaton(parse(pattern, source), f"the pattern {pattern.text!r}")


@once
def _built_in(kind: str, in_runs: bool = False) -> Automaton:
    node: Node
    visible = ~reference.WHITESPACE
    if kind == "WhitespaceSplit":
        node = Repeat(Char(visible))
    elif kind == "Whitespace":
        word = reference.matching("tokenizers", reference.WORD_CHARACTER)
        node = Choice((Repeat(Char(word)), Repeat(Char(~word & visible))))
    elif kind == "BertPreTokenizer":
        punctuation = reference.isolated_by(kind)
        node = Choice((Char(punctuation), Repeat(Char(~punctuation & visible))))
    else:
        node = Repeat(Char(reference.isolated_by(kind)), most=None if in_runs else 1)
    return Automaton(node, kind)


def plan_split(step: Step, source: str) -> SplitRule:
    match step.kind:
        case "Split":
            split = SplitRule(compile_pattern(step["pattern"], source), step["behavior"], step["invert"])
        case "WhitespaceSplit" | "Whitespace" | "BertPreTokenizer":
            split = SplitRule(_built_in(step.kind), "Removed", invert=True)
        case "Digits":
            split = SplitRule(_built_in("Digits", in_runs=not step.settings.get("individual_digits")))
        case "Punctuation":
            split = SplitRule(_built_in("Punctuation"), step.settings.get("behavior", "Isolated"))
        case "CharDelimiterSplit":
            split = SplitRule(Automaton(Char(CharSet.of(step["delimiter"])), step.kind), "Removed")
        case _:
            raise UnsupportedError(f"the pre-tokenizer {step.kind}")
    if split.behavior not in BEHAVIORS:
        raise UnsupportedError(f"the split behavior {split.behavior}")
    return split


def safe_cuts(steps: Sequence[Step], source: str) -> np.ndarray:
    """[256, 256]: the pairs of bytes between which `steps` always end a word, whatever else the text holds."""
    cuts, harmless = np.zeros((256, 256), bool), np.ones((256, 256), bool)
    for step in steps:
        if step.kind in REWRITERS:
            break
        split = plan_split(step, source)
        if split.behavior not in ("Removed", "Isolated"):
            break
        cuts |= harmless & split.automaton.cut_effects.certain
        harmless &= split.automaton.cut_effects.harmless
    return cuts
