"""The old and the new vocabulary of `carry`, from its flags, Gin files and a T5X run's own config.gin."""

import argparse
import dataclasses
import os
import warnings
from typing import Any

from seqio_vocabs.cli import flags
from seqio_vocabs.cli.quiet import import_tensorflow
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class NamedVocabulary:
    """A vocabulary as the user has named it."""

    source: str
    options: dict[str, Any]
    # Where Gin files have named it: the function or class that makes it there.
    maker: str | None = None

    def with_options(self, options: dict[str, Any]) -> "NamedVocabulary":
        return dataclasses.replace(self, options=self.options | options)

    @lazy
    def tokenizer(self) -> Tokenizer:
        if not self.maker:
            return flags.load_tokenizer(self.source, flags.as_arguments(self.options))
        import seqio_vocabs

        try:
            vocabulary = getattr(seqio_vocabs, self.maker)(self.source, **self.options | {"engine": "python"})
        except TypeError as error:
            raise VocabularyError(f"{self.maker} can't take these options: {error}.", "Check their names.") from None
        return vocabulary.as_tokenizer()


def _from_gin(files: list[str], args: argparse.Namespace, bindings: list[str]) -> NamedVocabulary:
    import_tensorflow()  # Importing Gin registers this package's names, which need it.
    from seqio_vocabs.cli.gin_vocabulary import find_vocabulary

    maker, source, options = find_vocabulary(files, bindings, args.gin_search_paths or ())
    return NamedVocabulary(source, options, maker)


def _named(name: str, options: dict[str, Any], args: argparse.Namespace) -> NamedVocabulary:
    return (
        _from_gin([name], args, []).with_options(options) if name.endswith(".gin") else NamedVocabulary(name, options)
    )


def old_vocabulary(args: argparse.Namespace, is_t5x: bool) -> NamedVocabulary:
    options = flags.vocabulary_options(args.old_options)
    config = os.path.join(os.path.dirname(storage.absolute(args.checkpoint).rstrip("/")), "config.gin")
    if is_t5x and storage.is_file(config):
        try:
            of_run = _from_gin([config], args, [])
        except UnsupportedError as error:
            if not args.old:
                raise VocabularyError(error.cause, "Name the vocabulary with --old and --old_options.") from None
            warnings.warn(f"{error.cause} So --old can't be checked against it.", stacklevel=1)
        else:
            return _as_in_run(of_run, config, options, args)
    if is_t5x and not args.old:
        raise VocabularyError(
            f"A T5X checkpoint doesn't say what its vocabulary is, and there is no {config}.",
            "Name the vocabulary with --old.",
        )
    return _named(args.old or args.checkpoint, options, args)


def _as_in_run(
    of_run: NamedVocabulary, config: str, options: dict[str, Any], args: argparse.Namespace
) -> NamedVocabulary:
    """The run's vocabulary. `--old` may say where its files lie now, and all else that is given must agree with it."""
    # Stock T5X gives the number of rows to the network, and not to the vocabulary.
    rows = {name: options.pop(name) for name in ("embedding_size",) if name in options}
    given = _named(args.old, options, args) if args.old else dataclasses.replace(of_run, options=options)
    moved = dataclasses.replace(of_run, source=given.source)
    try:
        trained = of_run.tokenizer
    except VocabularyError as error:
        if not args.old:
            raise VocabularyError(
                f"{config}: {error.cause}", "Pass the tokenizer's present location as --old."
            ) from None
        warnings.warn(f"{config}: {error.cause} So {given.source} is taken to be that tokenizer.", stacklevel=1)
        of_run, trained = moved, moved.tokenizer
    # Without options, --old is a saved vocabulary or only the tokenizer's file.
    candidates = [given] if options or (args.old and given.maker) else [given, moved] if args.old else [of_run]
    is_same = any(choice.tokenizer == trained for choice in candidates)
    if not is_same or rows | of_run.options != of_run.options | rows:
        settings = ", ".join([of_run.source, *(f"{name}={value!r}" for name, value in of_run.options.items())])
        raise VocabularyError(
            f"{config} says that the model was trained with {settings}, and --old or --old_options say otherwise.",
            "Leave those flags out. If that file belongs to another run, move it away.",
        )
    return of_run.with_options(rows) if rows else of_run


def new_vocabulary(args: argparse.Namespace, old: NamedVocabulary) -> NamedVocabulary:
    options, is_gin = flags.vocabulary_options(args), bool(args.new and args.new.endswith(".gin"))
    if files := ([args.new] if is_gin else []) + args.gin_file:
        if args.new and not is_gin:
            raise VocabularyError("--new and --gin_file both name the new vocabulary.", "Pass one of them.")
        return _from_gin(files, args, args.gin_bindings).with_options(options)
    if args.gin_bindings:
        raise VocabularyError(
            "Gin bindings were given, but no Gin file for the new vocabulary.", "Name its files with --gin_file."
        )
    if args.new:
        return NamedVocabulary(args.new, options)
    # The new options come on top of the old ones, so that the old sentinels aren't lost.
    kept = {name: value for name, value in old.options.items() if name != "embedding_size"}
    tokens = [*kept.get("extra_tokens", ()), *options.get("extra_tokens", ())]
    return dataclasses.replace(old, options=kept | options | {"extra_tokens": tokens})
