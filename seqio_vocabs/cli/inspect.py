"""Show what a vocabulary is, and how it tokenizes a text."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, summary, terminal

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=flags.VOCAB_HELP)
    # Not nargs="?", with which argparse refuses a text that comes after a flag.
    parser.add_argument("text", metavar="TEXT", help="a text to show as tokens (optional)").required = False
    flags.add_switch(parser, "json", "print JSON")
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.graph.plan.support import choose_engine

    tokenizer = flags.load_tokenizer(args.vocab, args)
    engine = choose_engine(tokenizer.tables, args.engine or "auto", args.vocab)
    facts = _facts(tokenizer, engine)
    if args.text is not None:
        ids = tokenizer.encode(os.fsencode(args.text))
        tokens = [tokenizer.id_to_token(id) for id in ids]
        facts |= {"ids": ids, "tokens": tokens, "decoded": tokenizer.decode(ids, truncate_at_eos=False)}
    if args.json:
        terminal.print_json(facts)
        return
    problem, engines = facts["t5x"]["problem"], facts["engine"]
    if facts["engine_for_files"] != engines:
        engines = f"{facts['engine_for_files']} in a Task over files and in the cache job; {engines} in encode_tf"
    terminal.print_table(
        [
            ("kind", facts["kind"]),
            ("engine", engines),
            *((name, facts[name]) for name in ("vocab_size", "embedding_size", "extra_ids")),
            ("adds_space", "yes" if facts["adds_space"] else "no"),
            *((name, facts[name]) for name in ("fingerprint", "commit") if name in facts),
            ("T5X", f"can't use it as it is: {problem}" if problem else "can use it as it is"),
        ]
    )
    print()
    summary.print_special_tokens(tokenizer)
    if args.text is not None:
        print(f"\n{len(facts['ids']):,} tokens for {len(os.fsencode(args.text)):,} bytes")
        summary.print_tokens(tokenizer, facts["ids"])
        if facts["decoded"] != args.text:
            print(f"It decodes to other text: {terminal.visible(facts['decoded'])}")


def _facts(tokenizer: "Tokenizer", engine: str) -> dict[str, Any]:
    problem = _t5x_problem(tokenizer)
    members = ("vocab_size", "embedding_size", "extra_ids", "adds_space", "fingerprint")
    commit = getattr(getattr(tokenizer.origin, "files", None), "commit", None)
    return {
        "kind": summary.kind_of(tokenizer),
        "engine": "python" if engine == "python" else "graph",
        "engine_for_files": tokenizer.tables.engine_in_python(engine),
        **{name: getattr(tokenizer, name) for name in members},
        **({"commit": commit} if commit else {}),
        "roles": summary.roles_of(tokenizer),
        "special_tokens": {token: id for id, token in summary.special_tokens(tokenizer).items()},
        "t5x": {"usable": problem is None, "problem": problem},
    }


def _t5x_problem(tokenizer: "Tokenizer") -> str | None:
    """T5X masks id 0 as padding, whatever `pad_id` says, and stops decoding at EOS."""
    uses_zero = tokenizer.uses_id_zero(parse_special_tokens=False)
    if tokenizer.eos_id is None:
        return f"it has no EOS. Pass --eos_token{' and --t5_start_tokens' * uses_zero}."
    if uses_zero:
        return f"id 0 is {tokenizer.id_to_token(0)!r}, which T5X would drop as padding. Pass --t5_start_tokens."
    return None
