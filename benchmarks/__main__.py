"""Measures, prints, and rewrites the tables and the chart in docs/speed.md."""

import argparse
import importlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import corpora, report

# Each is a module with a TITLE, and a function `measure` from a Run to Rows.
SECTIONS = (
    "command",
    "caching",
    "streams",
    "handwritten",
    "limits",
    "engine",
    "conversations",
    "mixtures",
    "deterministic",
    "scale",
    "views",
    "memory",
)
_TRANSFORMERS = Path(sys.prefix, "tokenizers-0.23")


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} and parity; by default all but parity")
    absolute = {"type": lambda path: Path(path).resolve()}
    parser.add_argument(
        "--corpus", **absolute, action="append", required=True, help='JSON Lines with "text"; repeat it'
    )
    parser.add_argument("--large", **absolute, help="a corpus of some 400 MB for the cache command (the first one)")
    parser.add_argument("--peers", type=lambda path: Path(path).absolute(), help="the Python that has the peers")
    parser.add_argument("--checkout", **absolute, help="another checkout of this package, to measure in the same run")
    parser.add_argument(
        "--transformers", **absolute, help="a folder with transformers (that of `make test-transformers`)"
    )
    parser.add_argument("--repeats", type=int, default=1, help="how many processes measure each short pass (1)")
    parser.add_argument("--keep_docs", action="store_true", help="only print")
    args = parser.parse_args()
    if unknown := set(args.sections) - {*SECTIONS, "parity"}:
        parser.error(f"there is no section {unknown.pop()}")
    if missing := [
        path
        for path in (*args.corpus, args.large, args.peers, args.checkout, args.transformers)
        if path and not path.exists()
    ]:
        parser.error(f"{missing[0]} doesn't exist")
    if len({path.name for path in args.corpus}) < len(args.corpus):
        parser.error("two corpora have the same name")
    args.transformers = args.transformers or (_TRANSFORMERS if _TRANSFORMERS.exists() else None)
    return args


def _run_parity(args):
    text, mismatches = importlib.import_module("benchmarks.parity").run(args.corpus[0])
    print(text)
    if not args.keep_docs:
        report.replace_marked(report.DOCS / "parity.md", "parity", lambda _: text)
    return not mismatches


def _run_section(name, args):
    section = importlib.import_module(f"benchmarks.{name}")
    with tempfile.TemporaryDirectory() as folder:
        texts = [corpora.Corpus.of(path, folder) for path in args.corpus]
        small = corpora.warm_up(folder), corpora.tiny(folder)
        options = args.checkout, args.transformers, args.repeats, args.large or args.corpus[0], args.peers
        run = report.Run(texts, *small, Path(folder), *options)
        try:
            rows = list(section.measure(run))
        except RuntimeError:  # The other sections are still worth their time.
            traceback.print_exc()
            return False
    print(report.as_text(section.TITLE, rows, bool(args.checkout)), flush=True)
    if not args.keep_docs:
        report.write_section(name, section, rows)
        if name == "streams":
            report.write_setting(run)
            report.draw(section.bars(rows))
    return True


def main():
    args, start = _arguments(), time.perf_counter()
    names = args.sections or SECTIONS
    failed = [name for name in names if not (_run_parity(args) if name == "parity" else _run_section(name, args))]
    print(f"It took {(time.perf_counter() - start) / 60:.1f} minutes.", file=sys.stderr)
    raise SystemExit(f"These failed: {', '.join(failed)}." if failed else 0)


main()
