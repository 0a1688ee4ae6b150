"""Prints every real chat template's results beside transformers, and writes their total into docs/parity.md."""

import collections
import sys

from benchmarks import harness, report
from tests import samples
from tests.objectives.chat import sweep
from tests.objectives.chat.conversations import CASES

COLUMNS = {
    sweep.RIGHT: "Right",
    sweep.REFUSED: "Refused",
    "wrong": "Wrong",
    sweep.LOSES_A_TURN: "Loses a turn",
    sweep.NOT_RENDERED: "transformers fails",
}


def main() -> None:
    total: collections.Counter[str] = collections.Counter()
    for name in samples.chat_templates():
        verdicts = (sweep.judge(name, case)[0] for case in CASES)
        counts = collections.Counter(COLUMNS.get(verdict, "Wrong") for verdict in verdicts)
        print(name, dict(counts))
        total += counts
    table = harness.table(list(COLUMNS.values()), [[f"{total[column]:,}" for column in COLUMNS.values()]])
    report.replace_marked(report.DOCS / "parity.md", "templates", lambda _: table)
    sys.exit(total["Wrong"] > 0)


if __name__ == "__main__":
    main()
