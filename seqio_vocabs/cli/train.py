"""Train a SentencePiece model in T5's layout, with byte fallback, that keeps all whitespace."""

import argparse
import itertools

from seqio_vocabs.cli import documents, flags, summary, terminal

_OPTIONS = "vocab_size model_type extra_ids character_coverage split_digits max_lines"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary.add_output_options(parser)
    parser.add_argument("--vocab_size", type=flags.positive, metavar="N", help="the number of pieces (default: 32000)")
    parser.add_argument("--model_type", choices=("unigram", "bpe"), help="the algorithm (default: unigram)")
    parser.add_argument("--extra_ids", type=int, metavar="N", help="the number of sentinels, on top of the pieces")
    parser.add_argument(
        "--character_coverage",
        type=float,
        metavar="SHARE",
        help="the share of the text whose characters get pieces; rarer ones are written as bytes (default: 0.9995)",
    )
    flags.add_switch(parser, "split_digits", "make each digit a piece of its own")
    parser.add_argument(
        "--max_lines",
        type=flags.positive,
        metavar="N",
        help="train on a random sample of at most this many lines (default: 1000000)",
    )
    flags.add_data_options(parser, required=True)


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.seqio_adapters.vocabularies.training import train_sentencepiece
    from seqio_vocabs.tokenizer.saving import check_folder

    check_folder(args.output, bool(args.overwrite))
    texts = itertools.chain.from_iterable(documents.read_batches(args, learns=True))
    vocabulary = train_sentencepiece(texts, **flags.given(args, _OPTIONS))
    vocabulary.save(args.output, bool(args.overwrite))
    print(
        f"Wrote {terminal.visible(args.output)}: {summary.kind_of(vocabulary.as_tokenizer())}, "
        f"{vocabulary.vocab_size:,} ids.\n"
    )
    summary.print_special_tokens(vocabulary.as_tokenizer())
