"""Ready Tasks, for `MIXTURE_OR_TASK_MODULE` and `--module_import`. Importing this registers them.

They run on a small text and vocabulary that come with the package, so they need no network:
seqio_vocabs_demo_lm, _span_corruption, _prefix_lm, _text_to_text and _chat, and the Mixture seqio_vocabs_demo_ul2.
"""

import functools
import warnings
from pathlib import Path

import gin

import seqio_vocabs as sv

_DATA = Path(__file__).with_name("data")
DEMO_TEXT = str(_DATA / "text.jsonl")
DEMO_TOKENIZER = str(_DATA / "tokenizer.model")

# Gin's bindings would fill in an option left out, so the usual ones are spelled in this file.
DEMO_VOCABULARY = sv.SentencePieceVocabulary(
    DEMO_TOKENIZER,
    extra_ids=100,
    extra_tokens=("<|im_start|>", "<|im_end|>"),
    sentinels_last=True,
    t5_start_tokens=True,
)


gin.constant("seqio_vocabs.DEMO_VOCABULARY", DEMO_VOCABULARY)


def _splits(name: str) -> dict[str, Path]:
    return dict.fromkeys(("train", "validation", "test"), _DATA / name)


def register() -> None:
    """Registers the Tasks again, after a registry was reset."""
    texts, questions = _splits("text.jsonl"), _splits("questions.jsonl")
    add_task = functools.partial(sv.add_task, vocabulary=DEMO_VOCABULARY, format="jsonl")
    for objective in "lm", "span_corruption", "prefix_lm":
        add_task(f"seqio_vocabs_demo_{objective}", texts, objective=objective, field="text")
    answering = sv.TextToText(inputs="question: {question}", targets="{answer}")
    add_task("seqio_vocabs_demo_text_to_text", questions, objective=answering, field=None)
    add_task("seqio_vocabs_demo_chat", questions, objective=sv.Chat(template="chatml"), field="messages")
    sv.add_ul2_mixture("seqio_vocabs_demo_ul2", texts, DEMO_VOCABULARY, format="jsonl", field="text")


with warnings.catch_warnings():
    # A demo needs no held-out data, so all its splits read one file.
    warnings.filterwarnings("ignore", "The splits .* both read")
    register()
