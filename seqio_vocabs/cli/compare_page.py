"""The page of `compare --html`."""

import importlib.resources
from collections.abc import Sequence
from typing import Any

import jinja2

from seqio_vocabs.cli import terminal
from seqio_vocabs.cli.spans import spans_of
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


def render_page(
    report: dict[str, Any],
    table: Sequence[Sequence[str]],
    vocabularies: Sequence[Tokenizer],
    passages: Sequence[str],
) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["visible"] = _visible
    template = importlib.resources.files("seqio_vocabs.cli").joinpath("compare_page.html").read_text("utf-8")
    return environment.from_string(template).render(
        report=report,
        table=table,
        most=max(result["bytes_per_token"] or 1 for result in report["vocabularies"]),
        passages=[[_tokenized(tokenizer, text) for tokenizer in vocabularies] for text in passages],
    )


def _tokenized(tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    ids = tokenizer.encode(text, parse_special_tokens=False)
    return {
        "count": len(ids),
        "spans": spans_of(tokenizer, ids),
        "unk_id": tokenizer.unk_id,
        "is_lossy": tokenizer.decode(ids, truncate_at_eos=False) != text,
    }


def _visible(text: str) -> str:
    """Returns the text with a visible mark for each line break, which still breaks the line."""
    return "↵\n".join(map(terminal.visible, text.split("\n")))
