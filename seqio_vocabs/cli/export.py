"""Write a vocabulary as a SavedModel that needs only TensorFlow and TensorFlow Text."""

import argparse

from seqio_vocabs.cli import flags, summary, terminal
from seqio_vocabs.core.errors import UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=flags.VOCAB_HELP)
    summary.add_output_options(parser)
    flags.add_switch(parser, "template", "add the tokens of the file's template, such as [CLS] and [SEP]")
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.graph.plan.support import refusal_of

    # The export takes the graph engine by itself, so there is no fallback to warn of.
    vocabulary = flags.load_vocabulary(args.vocab, args, engine="python")
    if refusal := vocabulary.as_tokenizer()._tables.shared(refusal_of):
        raise UnsupportedError(f"{args.vocab} can't be a SavedModel: the graph engine can't run {refusal} exactly.")
    vocabulary.export_saved_model(args.output, bool(args.template), bool(args.overwrite))
    pair = "encode_pair, " if args.template else ""
    print(f"Wrote {terminal.visible(args.output)}, with the signatures encode, {pair}decode, words and tokens.")
