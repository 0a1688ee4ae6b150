"""python -m benchmarks --corpus FILE.jsonl [PART ...] measures, prints, and rewrites the tables in the docs."""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks import caching, load, parity, speed

DOCS = Path(__file__).parents[1] / "docs"
PARTS = ("pipelines", "encoding", "caching", "load", "parity")


def _write(part, text):
    page = DOCS / ("parity.md" if part == "parity" else "speed.md")
    between_marks = f"(?s)(?<=<!-- {part} -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(between_marks, lambda _: text.strip() + "\n", page.read_text(), count=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True, help='JSON Lines, with the field "text"')
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but parity")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    corpus, mismatches = args.corpus.resolve(), 0
    for part in args.parts or PARTS[:-1]:
        with tempfile.TemporaryDirectory() as folder:
            match part:
                case "pipelines":
                    text = speed.pipelines(corpus, folder, DOCS / "speed.svg")
                case "encoding":
                    text = speed.encoding(corpus, folder)
                case "caching":
                    text = caching.run(corpus)
                case "load":
                    text = load.run(corpus, folder)
                case "parity":
                    text, mismatches = parity.run(corpus)
        print(f"## {part}\n\n{text}\n", flush=True)
        _write(part, text)
    raise SystemExit(mismatches > 0)


main()
