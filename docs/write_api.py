"""Writes docs/api.md from the docstrings, with griffe2md. It parses the source, and imports none of it.

With --check it writes nothing, and fails if the page is out of date.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import griffe2md
import jinja2

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"

# Classes that users are given, but never construct.
NOT_CONSTRUCTED = {
    *("TokenizerVocabulary", "StreamDecoder", "Extension", "BatchedTask", "BatchedMixture"),
    *("RowSource", "Origin", "Batches", "StepDataset", "Tokenizer", "Vocabulary"),
}
SECTIONS = {
    "Vocabularies": "load Vocabulary TokenizerVocabulary SentencePieceVocabulary HuggingFaceVocabulary "
    "TiktokenVocabulary PythonVocabulary UnigramVocabulary PassThroughVocabulary Tokenizer StreamDecoder",
    "Extending and training": "extend Extension carry_embedding train_sentencepiece",
    "Tasks and Mixtures": "add_task BatchedTask add_mixture BatchedMixture add_ul2_mixture build_cache",
    "Objectives": "LM SpanCorruption PrefixLM TextToText Tokens Chat encode_chat Prompts Preference Objective Feature "
    "exact_match strip_text",
    "Feature converters": "LMFeatureConverter EncDecFeatureConverter DecoderFeatureConverter "
    "PreferenceFeatureConverter",
    "The deterministic dataset": "open_dataset DeterministicDataset Stage View group_by RowSource Batches "
    "StepDataset Origin",
    "Trainers": "as_transformers collator as_trl train_with_maxtext as_maxtext get_t5x_dataset note_t5x_start "
    "cool_down decode_answers",
    "Helpers for Gin files": "name_of embedding_size_of bos_id_of start_of",
    "Hand-written Tasks": "adopt guard_cache preprocessors",
    "Testing a vocabulary": "testing",
    "Errors": "Error VocabularyError UnsupportedError DataError BadRecordError CacheError",
}
INTRODUCTION = """\
# Reference

<!-- `make api` writes this page from the docstrings. Edit those, and not this file. -->

Every public name of `seqio_vocabs`. `help()` shows the same text. The examples run as they are after
`import seqio_vocabs as sv`, on a small text and tokenizer that come with the package. Those that open `cache/web` need
that cache first:

<!-- not run -->
```sh
demo=$(python -c 'import os, seqio_vocabs.tasks as t; print(os.path.dirname(t.DEMO_TEXT))')
seqio-vocabs cache --vocab $demo/tokenizer.model --data $demo/text.jsonl --name web --output_cache_dir cache
```
"""
# griffe2md would link every type and attribute to a heading, which most of them don't have here.
_TEMPLATES = {
    "expression.md.jinja": "{{ expression | string | replace('[', '\\\\[') }}",
    "docstring/attributes.md.jinja": "**Attributes:**\n{% for x in section.value %}\n"
    "- **{{ x.name }}** – {{ x.description }}{% endfor %}",
}


def _entries(package: griffe.Module, name: str) -> Iterator[tuple[str, int, Any]]:
    """Yields the title, the heading level and the object of a public name, and then of its documented members."""
    module = {"open_dataset": "deterministic.opening", "testing": ""}.get(name, "api")
    found = _resolved(package[f"{module}.{name}".lstrip(".")])
    yield name, 3, found
    members = dict(found.members)
    if name in ("Vocabulary", "Tokenizer"):
        members |= {x: package[f"tokenizer.padding.PaddedBatches.{x}"] for x in ("encode_batch", "decode_batch")}
    for member_name in found.exports if found.is_module else members:
        member = members[member_name]
        if found.is_module or (member.docstring and not member_name.startswith("_")):
            yield f"{name}.{member_name}", 4, _resolved(member)


def _resolved(member: Any) -> Any:
    return member.final_target if member.is_alias else member


def _signature(title: str, found: Any) -> str:
    if title in NOT_CONSTRUCTED or not (found.is_function or found.is_class):
        return ""
    if any(str(decorator.value) == "lazy" for decorator in found.decorators):  # This package's cached property.
        return ""
    arguments: list[str] = []
    for parameter in found.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and "*" not in arguments:
            arguments.append("*")
        if parameter.name not in ("self", "cls"):
            default = "" if stars or parameter.default is None else f"={parameter.default}"
            arguments.append(f"{stars}{parameter.name}{default}")
    call = f"{title.rpartition('.')[2]}({', '.join(arguments)})"
    # As "py", since the tests of the docs run every "python" block.
    return f"```py\n{textwrap.fill(call, 100, subsequent_indent='    ', break_on_hyphens=False)}\n```\n\n"


def render() -> str:
    """Returns the text of the page."""
    options: Any = {"returns_multiple_items": False, "warnings": False}
    package: Any = griffe.load(
        "seqio_vocabs",
        search_paths=[ROOT],
        docstring_parser="google",
        docstring_options=options,
        allow_inspection=False,
    )
    listed = {name for names in SECTIONS.values() for name in names.split()}
    if missing := sorted(set(package["api"].exports) - listed):
        raise SystemExit(f"{', '.join(missing)} must be added to SECTIONS in docs/write_api.py.")
    environment = griffe2md.prepare_env()
    environment.loader = jinja2.ChoiceLoader([jinja2.DictLoader(_TEMPLATES), environment.loader])
    template = environment.get_template("docstring.md.jinja")

    contents, body = ["| Topic | Names |", "|---|---|"], []
    for section, names in SECTIONS.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        contents.append(f"| {section} | {links} |")
        body.append(f"## {section}")
        for title, level, found in (entry for name in names.split() for entry in _entries(package, name)):
            text = template.render(griffe2md.prepare_context(found), docstring_sections=found.docstring.parsed)
            body.append(f"{'#' * level} `{title}`\n\n{_signature(title, found)}{text}")
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join([INTRODUCTION, "\n".join(contents), *body])).rstrip() + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date, and write nothing")
    checks, text = parser.parse_args().check, render()
    if not checks:
        PAGE.write_text(text, encoding="utf-8")
    elif text != PAGE.read_text(encoding="utf-8"):
        sys.exit("docs/api.md doesn't match the docstrings. Run `make api`, and commit the result.")


if __name__ == "__main__":
    main()
