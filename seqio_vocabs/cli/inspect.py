"""Show what a vocabulary is, and how it tokenizes a text."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, summary, terminal

if TYPE_CHECKING:
    from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=flags.VOCAB_HELP)
    # Not nargs="?", with which argparse refuses a text that comes after a flag.
    parser.add_argument("text", metavar="TEXT", help="a text to show as tokens (optional)").required = False
    flags.add_switch(parser, "json", "print JSON")
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> None:
    vocabulary = flags.load_vocabulary(args.vocab, args)
    facts = _facts(vocabulary)
    if args.text is not None:
        ids = vocabulary.encode(os.fsencode(args.text))
        tokens = [vocabulary.id_to_token(id) for id in ids]
        facts |= {"ids": ids, "tokens": tokens, "decoded": vocabulary.decode(ids, truncate_at_eos=False)}
    if args.json:
        terminal.print_json(facts)
        return
    problem = facts["t5x"]["problem"]
    terminal.print_table(
        [
            *((name, facts[name]) for name in ("kind", "engine", "vocab_size", "embedding_size", "extra_ids")),
            ("adds_space", "yes" if facts["adds_space"] else "no"),
            ("fingerprint", facts["fingerprint"]),
            ("T5X", f"can't use it as it is: {problem}" if problem else "can use it as it is"),
        ]
    )
    print()
    summary.print_special_tokens(vocabulary)
    if args.text is not None:
        print(f"\n{len(facts['ids']):,} tokens for {len(os.fsencode(args.text)):,} bytes")
        summary.print_tokens(vocabulary, facts["ids"])
        if facts["decoded"] != args.text:
            print(f"It decodes to other text: {terminal.visible(facts['decoded'])}")


def _facts(vocabulary: "TokenizerVocabulary") -> dict[str, Any]:
    problem = _t5x_problem(vocabulary)
    members = ("engine", "vocab_size", "embedding_size", "extra_ids", "adds_space", "fingerprint")
    return {
        "kind": summary.kind_of(vocabulary),
        **{name: getattr(vocabulary, name) for name in members},
        "roles": summary.roles_of(vocabulary),
        "special_tokens": {token: id for id, token in summary.special_tokens(vocabulary).items()},
        "t5x": {"usable": problem is None, "problem": problem},
    }


def _t5x_problem(vocabulary: "TokenizerVocabulary") -> str | None:
    """T5X masks id 0 as padding, whatever `pad_id` says, and stops decoding at EOS."""
    inserted = [vocabulary.eos_id, *map(vocabulary.sentinel_id, range(vocabulary.extra_ids))]
    uses_zero = 0 in inserted or vocabulary._can_give(0, parse_special_tokens=False)
    if vocabulary.eos_id is None:
        return f"it has no EOS. Pass --eos_token{' and --t5_start_tokens' * uses_zero}."
    if uses_zero:
        return f"id 0 is {vocabulary.id_to_token(0)!r}, which T5X would drop as padding. Pass --t5_start_tokens."
    return None
