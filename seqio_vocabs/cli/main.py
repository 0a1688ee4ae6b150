"""Parses the command line, runs a command and turns its errors into one message."""

import argparse
import gc
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

from seqio_vocabs import __version__
from seqio_vocabs.cli import flags, terminal
from seqio_vocabs.cli.quiet import import_tensorflow, set_environment
from seqio_vocabs.core.errors import Error, expected_errors, recover

# Each is a module with `add_arguments(parser)` and `run(args)`, which may return an exit status. It may say with
# `needs_tensorflow(args)` that some of its uses need none.
COMMANDS = ("demo", "preview", "inspect", "compare", "check", "export", "cache", "extend", "carry", "train")
_WITHOUT_TENSORFLOW = ("inspect", "carry")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seqio-vocabs", description="Any tokenizer as a SeqIO vocabulary.")
    parser.add_argument("--version", action="version", version=f"seqio-vocabs {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"seqio_vocabs.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run, needs_tensorflow=getattr(module, "needs_tensorflow", lambda args: True))
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    # Importing and reading a tokenizer make millions of objects, and by default the collector runs after every 700.
    gc.set_threshold(100_000)
    args = build_parser().parse_args(list(_in_argparse_style(sys.argv[1:] if argv is None else argv)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A token may be in any script, and the terminal in ASCII.
    set_environment()
    if args.command not in _WITHOUT_TENSORFLOW and args.needs_tensorflow(args):
        import_tensorflow()

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: terminal.tell(f"warning: {message}")
            try:
                status = args.run(args)
            except SystemExit as exit:
                raise Error(
                    f"Your code called sys.exit({exit.code!r}) before the command had finished.",
                    "Take that call out of the steps, the objective and the modules that register Tasks.",
                ) from None
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except expected_errors() as wrapped:
        error = recover(wrapped)
        advised = flags.as_flags(error.options, args)
        terminal.tell(f"error: {error}" + (f" As flags: {advised}" if advised else ""))
        status = 1
    except KeyboardInterrupt:
        status = 130
    sys.exit(status or 0)


def _in_argparse_style(argv: Sequence[str]) -> Iterator[str]:
    """Also takes the spellings of SeqIO's and T5X's flags: `--gin.NAME=VALUE`, `--flag=false` and `--flag=--value`."""
    words = iter(argv)
    for word in words:
        if word == "--pipeline_options" and (value := next(words, None)) is not None:
            yield f"{word}={value}"
        elif binding := re.fullmatch(r"--gin\.([^=]+)=(.*)", word, re.DOTALL):
            yield f"--gin_bindings={binding[1]} = {binding[2]}"
        elif switch := re.fullmatch(r"--(\w+)=([Tt]rue|[Ff]alse)", word):
            yield f"--{'no' if switch[2][0] in 'Ff' else ''}{switch[1]}" if switch[1] in flags.SWITCHES else word
        else:
            yield word
