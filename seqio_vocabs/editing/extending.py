"""Adds words to a vocabulary, and checks each by encoding it."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from seqio_vocabs.core.spec import Spec
from seqio_vocabs.editing.building import Editable, tokenizer_of
from seqio_vocabs.editing.growers import Form, Grower, grower_for
from seqio_vocabs.editing.probe import Probe
from seqio_vocabs.editing.words import Word, WordSource, is_unspaced, read_words
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.saving import render
from seqio_vocabs.tokenizer.tokenizer import Extension

# Keeps a line of prose, given by mistake, from becoming a token or hundreds of intermediate tokens.
MAX_WORD_CHARACTERS = 100


def extend(vocabulary: Editable, words: WordSource) -> Any:
    """Returns a new vocabulary in which each of `words` is one token. Every old token keeps its id.

    New tokens get the ids from the old `vocab_size` up. A warning reports the words that can't be one token. Another
    reports any intermediate tokens that BPE needed, since those can change the ids of text that holds no new word. To
    fit a trained model to the result, use `carry_embedding`.

    Args:
        vocabulary: A BPE or Unigram vocabulary: a SentencePiece model, a tokenizer.json or a rank file.
        words: A list; the path of a UTF-8 file with one word on each line; or the path of a SentencePiece model, whose
            pieces are taken. Their order decides the ids, so a set is sorted first. Blank lines, duplicates and spaces
            around a word are ignored.

    Returns:
        The extended vocabulary, or a `Tokenizer` if one was given. Its `extension` says what became of each word.

    Raises:
        VocabularyError: The vocabulary can't be extended, or the words can't be read.

    Examples:
        >>> old = sv.load(sv.tasks.DEMO_TOKENIZER)
        >>> new = sv.extend(old, ["bladderwrack", "the"])
        >>> len(new.encode("bladderwrack")), new.extension.present
        (1, ('the',))
    """
    extended = extend_quietly(vocabulary, read_words(words))
    report = extended.extension
    assert report is not None
    if report.unreachable:
        word, reason = next(iter(report.unreachable.items()))
        warnings.warn(
            f"{len(report.unreachable):,} of the words can't be one token, such as {word!r}: {reason}. "
            "The result's extension.unreachable lists them.",
            stacklevel=2,
        )
    if report.steps:
        warnings.warn(
            f"The words needed {len(report.steps):,} intermediate tokens, such as {report.steps[0]!r}, and text that "
            "contains one of them can get other ids. `seqio-vocabs extend --data` measures how much.",
            stacklevel=2,
        )
    return extended


def extend_quietly(vocabulary: Editable, words: list[Word]) -> Any:
    old = tokenizer_of(vocabulary, "extend")
    spec = old._portable_spec()
    grower = grower_for(spec)
    missing, unreachable = _missing_forms(spec, grower, words, old.adds_space)
    present = tuple(word.name for word in words if word.name not in missing and word.name not in unreachable)
    forms = {form for needed in missing.values() for form in needed}
    inside = _lying_inside({form.spelling for form in forms}, grower.ordinary)
    # If a part of an old token were matched whole, that would break the old token up.
    matchable = {form for form in forms if form.spelling not in inside and grower.can_match_whole(form)}
    whole = {form for needed in missing.values() for form in _best_whole(needed, matchable, grower)}

    # A form that merges can't make is tried whole. A word that still fails is left out, with its intermediate tokens.
    while True:
        grown, ids = _grow(spec, [form for needed in missing.values() for form in needed], whole)
        failed = {form for form, row in ids.items() if len(row) != 1 or row[0] == spec.roles.unk}
        if not failed:
            break
        hopeless = failed - (matchable - whole)
        whole |= failed & matchable
        for name in [name for name, needed in missing.items() if hopeless.intersection(needed)]:
            unreachable[name] = _why_not(grown, ids[next(form for form in missing.pop(name) if form in hopeless)])

    word_ids = {row[0] for row in ids.values()}
    steps = tuple(str(grown.tokens[id]) for id in range(len(spec.tokens), len(grown.tokens)) if id not in word_ids)
    extended = vocabulary._rebuilt(TokenizerFiles(None, *render(grown)))
    extended.extension = Extension(
        added={name: tuple(dict.fromkeys(ids[form][0] for form in needed)) for name, needed in missing.items()},
        present=present,
        unreachable=unreachable,
        yielding=tuple(
            name for name, needed in missing.items() if is_unspaced(needed[0].text) and needed[0] not in whole
        ),
        steps=steps,
    )
    return extended


def _missing_forms(
    spec: Spec, grower: Grower, words: list[Word], adds_space: bool
) -> tuple[dict[str, list[Form]], dict[str, str]]:
    """By word, the forms that aren't one token yet; and the words that never can be, with the reason."""
    probe = Probe(spec)
    texts = list(dict.fromkeys(text for word in words for text in word.forms))
    old_ids = dict(zip(texts, map(tuple, probe.encode(texts)), strict=True))
    special = {token.id: token.content for token in spec.added if token.special and token.id != spec.roles.unk}
    missing, unreachable = {}, {}
    for word in words:
        forms = [Form(text, probe.spell(text), old_ids[text]) for text in word.forms]
        needed = [form for form in forms if len(form.old_ids) != 1 or form.old_ids[0] == spec.roles.unk]
        # A tokenizer that adds a space gives the last form for the word alone.
        if not needed or (adds_space and forms[-1] not in needed) or word.name in special.values():
            continue
        if held := [special[id] for form in forms for id in form.old_ids if id in special]:
            unreachable[word.name] = f"it holds the special token {held[0]}"
        elif len(word.name) > MAX_WORD_CHARACTERS:
            unreachable[word.name] = f"it is longer than {MAX_WORD_CHARACTERS} characters"
        elif any(not probe.normalize(form.text).strip(" ▁") for form in forms):
            unreachable[word.name] = "the normalizer deletes it"
        elif taken := [form.spelling for form in needed if form.spelling in grower.reserved]:
            unreachable[word.name] = f"{taken[0]} is the spelling of a reserved token"
        else:
            missing[word.name] = needed
    return missing, unreachable


def _lying_inside(spellings: Collection[str], tokens: Iterable[str]) -> set[str]:
    """Those of `spellings` that are part of one of `tokens`."""
    lengths = sorted({len(spelling) for spelling in spellings})
    return {
        part
        for token in tokens
        for length in itertools.takewhile(len(token).__ge__, lengths)
        for start in range(len(token) - length + 1)
        if (part := token[start : start + length]) in spellings
    }


def _best_whole(forms: list[Form], matchable: set[Form], grower: Grower) -> list[Form]:
    """The forms of one word to match whole from the start."""
    for index, form in enumerate(forms):
        if form in matchable and grower.joins_badly(form):
            # The bare form comes first. Matched whole, it would cut the form with the space in two.
            return [form for form in forms[index:] if form in matchable]
    return []


def _grow(spec: Spec, forms: list[Form], whole: set[Form]) -> tuple[Spec, Mapping[Form, list[int]]]:
    """The Spec with `forms`, and the ids that its library gives for each."""
    grower = grower_for(spec)
    for form in forms:
        if form in whole:
            grower.add_whole(form)
    # Short words come first, so that they serve as the intermediate tokens of longer ones.
    for form in sorted((form for form in forms if form not in whole), key=lambda form: len(form.spelling)):
        grower.add_joined(form)
    grown = grower.build() if forms else spec
    return grown, dict(zip(forms, Probe(grown).encode([form.text for form in forms]), strict=True))


def _why_not(spec: Spec, ids: list[int]) -> str:
    parts = " + ".join(str(spec.tokens[id]) for id in ids)
    return f"the tokenizer cuts it into {parts} before its model can join them"
