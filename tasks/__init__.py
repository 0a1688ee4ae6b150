"""Ready Tasks, for `MIXTURE_OR_TASK_MODULE` and `--module_import`. Importing this registers them.

They run on a small text and vocabulary that come with the package, so they need no network:
seqio_vocabs_demo_lm, _span_corruption, _prefix_lm, _text_to_text and _chat, and the Mixture seqio_vocabs_demo_ul2.
"""

from pathlib import Path

import seqio_vocabs as sv

_DATA = Path(__file__).with_name("data")
DEMO_TEXT = str(_DATA / "text.jsonl")
DEMO_TOKENIZER = str(_DATA / "tokenizer.model")

# Gin's bindings would fill in an option left out, so each one that configs/ binds is spelled here.
DEMO_VOCABULARY = sv.SentencePieceVocabulary(
    DEMO_TOKENIZER,
    extra_ids=100,
    extra_tokens=("<|im_start|>", "<|im_end|>"),
    sentinels_last=True,
    t5_start_tokens=True,
)


def _splits(name: str) -> dict[str, Path]:
    return dict.fromkeys(("train", "validation", "test"), _DATA / name)


def register() -> None:
    """Registers the Tasks again, after a registry was reset."""
    for objective in "lm", "span_corruption", "prefix_lm":
        sv.add_task(f"seqio_vocabs_demo_{objective}", _splits("text.jsonl"), DEMO_VOCABULARY, objective)
    questions = sv.TextToText(inputs="question: {question}", targets="{answer}")
    sv.add_task("seqio_vocabs_demo_text_to_text", _splits("questions.jsonl"), DEMO_VOCABULARY, questions)
    sv.add_task("seqio_vocabs_demo_chat", _splits("questions.jsonl"), DEMO_VOCABULARY, sv.Chat(template="chatml"))
    sv.add_ul2_mixture("seqio_vocabs_demo_ul2", _splits("text.jsonl"), DEMO_VOCABULARY)


register()
