"""Show what a vocabulary or a cache is, and how it tokenizes a text."""

import argparse
import glob
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, summary, terminal
from seqio_vocabs.core.errors import DataError, VocabularyError

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_SHOWN_CHARACTERS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=f"{flags.VOCAB_HELP}; or a cache's folder")
    # Not nargs="?", with which argparse refuses a text that comes after a flag.
    parser.add_argument("text", metavar="TEXT", help="a text to show as tokens (optional)").required = False
    flags.add_switch(parser, "json", "print the result as JSON")
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.graph.plan.support import choose_engine

    cache, tokenizer = _open(args)
    if cache and not args.json:
        _print_cache(cache)
    if tokenizer is None:
        if args.json:
            terminal.print_json({"cache": cache})
        return
    engine = choose_engine(tokenizer._tables, args.engine or "auto", args.vocab)
    report: dict[str, Any] = _report_on(tokenizer, engine) | ({"cache": cache} if cache else {})
    if args.text is not None:
        ids = tokenizer.encode(os.fsencode(args.text))
        tokens = [tokenizer.id_to_token(id) for id in ids]
        report |= {"ids": ids, "tokens": tokens, "decoded": tokenizer.decode(ids, truncate_at_eos=False)}
    if args.json:
        terminal.print_json(report)
        return
    problem, engines = report["t5x"]["problem"], report["engine"]
    if report["engine_for_files"] != engines:
        engines = f"{report['engine_for_files']} in a Task over files; {engines} in encode_tf"
    terminal.print_table(
        [
            ("kind", report["kind"]),
            ("engine", engines),
            *((name, report[name]) for name in ("vocab_size", "embedding_size", "extra_ids")),
            ("adds_space", "yes" if report["adds_space"] else "no"),
            *((name, report[name]) for name in ("fingerprint", "commit") if name in report),
            ("T5X", f"can't use it as it is: {problem}" if problem else "can use it as it is"),
        ]
    )
    print()
    summary.print_special_tokens(tokenizer)
    if args.text is not None:
        print(f"\n{len(report['ids']):,} tokens for {len(os.fsencode(args.text)):,} bytes")
        summary.print_tokens(tokenizer, report["ids"])
        if report["decoded"] != args.text:
            print(f"It decodes to other text: {terminal.visible(report['decoded'])}")


def _open(args: argparse.Namespace) -> tuple[dict[str, Any] | None, "Tokenizer | None"]:
    """Returns the cache's description, if the folder is a cache, and the tokenizer, unless the cache has no copy."""
    from seqio_vocabs.cache.recipes import finding
    from seqio_vocabs.cache.store import columns
    from seqio_vocabs.cache.store.cache import is_complete
    from seqio_vocabs.cache.store.manifest import COMPLETED
    from seqio_vocabs.core import storage

    folder = storage.absolute(args.vocab)
    if not (storage.is_url(folder) or os.path.isdir(folder)) or not _can_tell(lambda: is_complete(folder)):
        try:
            return None, flags.load_tokenizer(args.vocab, args)
        except VocabularyError:
            if inner := sorted(glob.glob(os.path.join(glob.escape(args.vocab), "*", COMPLETED))):
                example = os.path.dirname(inner[0])
                raise DataError(f"{args.vocab} holds caches.", f"Name one of them, such as {example}.") from None
            raise
    from seqio_vocabs.deterministic import folders

    if ignored := list(flags.vocabulary_options(args).keys() - {"engine"}):
        raise DataError(f"--{ignored[0]} doesn't go with a cache, whose vocabulary is fixed.", "Leave it out.")
    manifest = finding.read_manifest(folder)
    cache = {
        "name": manifest.task,
        "vocabulary": manifest.vocabulary,
        "objective": (manifest.objective or {}).get("name") or manifest.settings.get("objective"),
        "settings": manifest.settings,
        "splits": {
            name: {"shards": len(cached.shards), "files": len(cached.files), **cached.totals}
            for name, cached in manifest.splits.items()
        },
    }
    if found := columns.Columns.read(folder):
        split = "train" if "train" in manifest.splits else next(iter(manifest.splits))
        cache["columns"] = columns.summary(finding.open_split(folder, split)[0], found)
    has_copy = manifest.tokenizer_checksums()
    return cache, folders.tokenizer_of(folder, manifest).loaded if has_copy or args.text is not None else None


def _can_tell(is_cache: Callable[[], bool]) -> bool:
    try:
        return is_cache()
    except OSError:  # Loading it as a tokenizer reports that.
        return False


def _print_cache(cache: dict[str, Any]) -> None:
    terminal.print_table(
        [
            ("cache", cache["name"]),
            ("vocabulary", cache["vocabulary"]),
            ("objective", cache["objective"] or "hand-written"),
        ]
    )
    print()
    names = list(dict.fromkeys(name for totals in cache["splits"].values() for name in totals))
    rows = ((split, *(totals.get(name, 0) for name in names)) for split, totals in cache["splits"].items())
    terminal.print_table([("split", *(name.replace("_", " ") for name in names)), *rows])
    print()
    if "columns" in cache:
        heading = "column", "type", "nulls", "least", "greatest", "common values"
        terminal.print_table([heading, *(_row_of(name, facts) for name, facts in cache["columns"].items())])
        print()


def _row_of(column: str, facts: dict[str, Any]) -> tuple[object, ...]:
    def short(value: str | None) -> str:
        return value or "" if len(value or "") <= _SHOWN_CHARACTERS else f"…{str(value)[-_SHOWN_CHARACTERS:]}"

    common = ", ".join(f"{short(value)} ({count:,})" for value, count in facts["common"].items())
    return column, facts["type"], facts["nulls"], short(facts["least"]), short(facts["greatest"]), common


def _report_on(tokenizer: "Tokenizer", engine: str) -> dict[str, Any]:
    problem = _t5x_problem(tokenizer)
    members = ("vocab_size", "embedding_size", "extra_ids", "adds_space", "fingerprint")
    commit = getattr(getattr(tokenizer.origin, "files", None), "commit", None)
    return {
        "kind": summary.kind_of(tokenizer),
        "engine": "python" if engine == "python" else "graph",
        "engine_for_files": tokenizer._tables.engine_in_python(engine),
        **{name: getattr(tokenizer, name) for name in members},
        **({"commit": commit} if commit else {}),
        "roles": summary.roles_of(tokenizer),
        "special_tokens": {token: id for id, token in summary.special_tokens(tokenizer).items()},
        "t5x": {"usable": problem is None, "problem": problem},
    }


def _t5x_problem(tokenizer: "Tokenizer") -> str | None:
    """Says why T5X can't use the tokenizer. T5X masks id 0 whatever `pad_id` says, and stops decoding at EOS."""
    uses_zero = tokenizer._uses_id_zero(parse_special_tokens=False)
    if tokenizer.eos_id is None:
        return f"it has no EOS. Pass --eos_token{' and --t5_start_tokens' if uses_zero else ''}."
    if uses_zero:
        return f"id 0 is {tokenizer.id_to_token(0)!r}, which T5X would drop as padding. Pass --t5_start_tokens."
    return None
