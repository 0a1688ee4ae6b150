"""What a section is given and what it gives back, and how that gets into docs/speed.md."""

import dataclasses
import os
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.corpora import Corpus

DOCS = Path(__file__).parents[1] / "docs"
_HEADER = "Measure", "Ours", "Peer", "Peer's", "Ratio"


@dataclasses.dataclass(frozen=True)
class Run:
    corpora: list[Corpus]
    warm_up: Corpus
    tiny: Corpus
    # For files that are thrown away.
    folder: Path
    # Another checkout of this package, and a folder with transformers.
    checkout: Path | None
    transformers: Path | None
    # How many processes measure each of our short passes.
    repeats: int
    # The corpus for the cache command, and the Python of an environment with benchmarks/peers/requirements.txt.
    large: Path
    peers: Path | None

    def peer(self, program):
        """The start of a command that runs one of benchmarks/peers."""
        if not self.peers:
            raise RuntimeError("This needs --peers. See docs/speed.md.")
        return self.peers, Path(__file__).parent / "peers" / program


class Row(NamedTuple):
    """A figure is a number, a text, or the rates that `harness.rates` gives."""

    measure: str
    ours: object
    peer: str = ""
    theirs: object = None
    checkout: object = None

    def cells(self):
        both = self.ours, self.theirs
        ratio = None
        if all(isinstance(figure, dict) for figure in both):
            ratio = {clock: self.ours[clock] / self.theirs[clock] for clock in ("wall", "cpu")}
        return self.measure, _cell(self.ours), self.peer, _cell(self.theirs), _cell(ratio), _cell(self.checkout)


class Detail(Row):
    """A figure for whoever tunes the code. It is printed, and left out of the docs."""


def _cell(figure):
    if isinstance(figure, dict):
        return f"{_cell(figure['wall'])} ({_cell(figure['cpu'])})"
    if isinstance(figure, int | float):
        return f"{figure:.{2 if figure < 2 else 1 if figure < 100 else 0}f}"
    return figure or ""


def as_text(title, rows, with_checkout):
    header = (*_HEADER, "The other checkout")[: len(_HEADER) + with_checkout]
    return f"## {title}\n\n{harness.table(header, [row.cells()[: len(header)] for row in rows])}\n"


def replace_marked(page, mark, change):
    """Puts `change(text)` in place of the text between a page's marks."""
    between = f"(?s)(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)"
    text, count = re.subn(between, lambda found: change(found[0]).strip() + "\n", page.read_text(), count=1)
    assert count, f"{page} has no mark {mark}."
    page.write_text(text)


def _published(row):
    """The docs give rates per CPU second only, since the clock's are halved whenever a pass gets only one core."""
    ours, theirs = (figure["cpu"] if isinstance(figure, dict) else figure for figure in (row.ours, row.theirs))
    return row.measure, _cell(ours), f"{row.peer}: {_cell(theirs)}" if row.peer else ""


def write_section(name, section, rows):
    """A section's table stands between marks that have its name. A section may lay it out with a function `table`."""
    if rows := [row for row in rows if not isinstance(row, Detail)]:
        table = section.table(rows) if hasattr(section, "table") else (("", "Ours", "Peer"), map(_published, rows))
        replace_marked(DOCS / "speed.md", name, lambda _: harness.table(*table))


def write_setting(run):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    sizes = " and ".join(f"{corpus.name} ({corpus.bytes / 1e6:.0f} MB)" for corpus in run.corpora)
    machine = f"{len(os.sched_getaffinity(0))} cores" + (f" of an {processor[1]}" if processor else "")
    replace_marked(DOCS / "speed.md", "setting", lambda _: f"The figures are from {machine}, on {sizes}.")


def draw(rates):
    """`rates[corpus][label]` is our MB per CPU second and the peer's."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    widest = max(ours for bars in rates.values() for ours, _ in bars.values())
    for axes, (corpus, bars) in zip(panels, rates.items(), strict=True):
        (ours, theirs), places = zip(*bars.values(), strict=True), range(len(bars))
        upper = axes.barh([at - 0.2 for at in places], ours, 0.38, color="#1f6f8b")
        lower = axes.barh([at + 0.2 for at in places], theirs, 0.38, color="#b8b8b8")
        axes.bar_label(upper, [f"{a:.0f} ({a / b:.1f}×)" for a, b in bars.values()], padding=3)
        axes.bar_label(lower, fmt="%.1f", padding=3)
        axes.set_yticks(places, list(bars))
        axes.set(xlabel=f"MB of {corpus} per CPU second", xlim=(0, 1.4 * widest), ylim=(len(bars) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    labels = "seqio_vocabs, files to packed batches", "stock SeqIO (GPT-2, Qwen 3: a callback around tokenizers 1.0)"
    figure.legend([upper, lower], labels, loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
