"""Writes the table of docs/templates.md: every real chat template beside transformers."""

import collections
import sys
from pathlib import Path

from tests import samples
from tests.objectives.chat import sweep
from tests.objectives.chat.conversations import CASES

PAGE = Path(__file__).parents[1] / "docs" / "templates.md"
TABLE = "| Template |"


def main() -> None:
    lines = [f"{TABLE} Right | Refused | Wrong | Loses a turn | transformers fails |", "|---|---|---|---|---|---|"]
    total: collections.Counter[str] = collections.Counter()

    def add_line(name: str, counts: collections.Counter[str]) -> None:
        cells = [
            f"{counts[x]:,}" for x in (sweep.RIGHT, sweep.REFUSED, "wrong", sweep.LOSES_A_TURN, sweep.NOT_RENDERED)
        ]
        lines.append(f"| {' | '.join([name, *cells])} |")

    for name in samples.chat_templates():
        verdicts = (sweep.judge(name, case)[0] for case in CASES)
        known = sweep.RIGHT, sweep.REFUSED, sweep.LOSES_A_TURN, sweep.NOT_RENDERED
        counts = collections.Counter(verdict if verdict in known else "wrong" for verdict in verdicts)
        add_line(name, counts)
        total += counts
    add_line("**All**", total)
    PAGE.write_text(PAGE.read_text().partition(TABLE)[0] + "\n".join(lines) + "\n")
    print(lines[0], lines[-1], sep="\n")
    sys.exit(total["wrong"] > 0)


if __name__ == "__main__":
    main()
