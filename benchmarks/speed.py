"""Runs every contestant, and sets the results beside their targets."""

import functools

from benchmarks import contestants, corpora, harness, trials
from benchmarks.contestants import GIGATOKEN, KERAS, OLD_CALLBACK, PACKAGES, T5_FAST

CALLBACK = "callback 1.0"
LABELS = {"t5_model": "T5", T5_FAST: "T5, fast kernel", "mistral": "Mistral", "gpt2": "GPT-2", "qwen": "Qwen"}
_BYTE_LEVEL = ("gpt2", "qwen")

# Each row: the tokenizer, our contestant, the peers whose fastest counts, and the ratio aimed at.
PIPELINES = [
    ("t5_model", "graph", ("stock",), 4),
    (T5_FAST, "graph", ("stock",), 4),
    ("mistral", "graph", ("stock",), 5),
    *((tokenizer, "graph", (CALLBACK,), 5) for tokenizer in _BYTE_LEVEL),
    *((tokenizer, "python", ("free",), 0.6) for tokenizer in _BYTE_LEVEL),
]
ENCODINGS = [
    *((tokenizer, "graph", (OLD_CALLBACK,), 10) for tokenizer in _BYTE_LEVEL),
    ("gpt2", "graph", (CALLBACK, GIGATOKEN, KERAS), 3),
    # KerasHub's BPE has GPT-2's pattern built in.
    ("qwen", "graph", (CALLBACK, GIGATOKEN), 3),
    ("mistral", "graph", ("stock kernel",), 3),
    *((tokenizer, "graph per example", (OLD_CALLBACK,), 1) for tokenizer in _BYTE_LEVEL),
    *((tokenizer, "python", ("encode_batch",), 0.8) for tokenizer in _BYTE_LEVEL),
]


def _pairs(rows):
    return list(dict.fromkeys((tokenizer, who) for tokenizer, ours, peers, _ in rows for who in (ours, *peers)))


def measure(trial, rows, folder, names):
    """By tokenizer and contestant, the results. Nothing is timed before all give the source library's ids."""
    pairs = _pairs(rows)
    checked = [(tokenizer, who) for tokenizer, who in pairs if who not in ("free", "encode_batch")]
    for packages in dict.fromkeys(tuple(PACKAGES.get(who, ())) for _, who in checked):
        share = [(tokenizer, who) for tokenizer, who in checked if tuple(PACKAGES.get(who, ())) == packages]
        wrong = harness.in_process(contestants.disagreeing, share, folder, names, packages=packages)
        # KerasHub is known to give other ids, and is timed all the same.
        if wrong := [pair for pair in wrong if pair[1] != KERAS]:
            raise SystemExit(f"These give other ids than the source library: {wrong}")
    run = functools.partial(harness.in_process, trial)
    return {pair: run(*pair, folder, names, packages=PACKAGES.get(pair[1], ())) for pair in pairs}


def _ratios(rows, results, names, clock):
    for tokenizer, ours, peers, target in rows:
        ratios = [
            results[tokenizer, ours][n][clock] / max(results[tokenizer, p][n][clock] for p in peers) for n in names
        ]
        cells = [f"{ratio:.2f}" if ratio >= target else f"*{ratio:.2f}*" for ratio in ratios]
        yield LABELS[tokenizer], ours, peers[0] if len(peers) == 1 else "the fastest", target, *cells


def _ratio_table(rows, results, names, clock):
    return harness.table(["Tokenizer", "Ours", "Peer", "Target", *names], _ratios(rows, results, names, clock))


def _rate_table(results, names, clock, columns):
    rows = [
        (LABELS[tokenizer], who, *(f"{result[name][clock]:.1f}" for name in names), *(result[key] for key in columns))
        for (tokenizer, who), result in results.items()
    ]
    return harness.table(["Tokenizer", "Contestant", *names, *columns.values()], rows)


def pipelines(corpus, folder, chart_path):
    names = corpora.write_all(corpus, folder)
    results = measure(trials.pipeline, PIPELINES, folder, names)
    _draw(results, names[0], chart_path)
    rates = _rate_table(results, names, "wall", {"cold": "Cold start, s", "memory": "Peak GB"})
    return f"{_ratio_table(PIPELINES, results, names, 'wall')}\n\nMB per second:\n\n{rates}"


def encoding(corpus, folder):
    names = corpora.write_all(corpus, folder)
    results = measure(trials.encoding, ENCODINGS, folder, names)
    languages = [name for name in names if name in corpora.LANGUAGES]
    rates = _rate_table(results, names, "cpu", {})
    cold_rates = _rate_table(results, languages, "first", {"cold": "Cold start, s"})
    return (
        f"By CPU time:\n\n{_ratio_table(ENCODINGS, results, names, 'cpu')}\n\n"
        f"By the clock, on all cores:\n\n{_ratio_table(ENCODINGS, results, names, 'wall')}\n\n"
        f"MB per CPU second, warm:\n\n{rates}\n\nMB per CPU second, on the first pass:\n\n{cold_rates}"
    )


def _draw(results, name, path):
    import matplotlib.figure

    rows = [(tokenizer, peers[0]) for tokenizer, ours, peers, _ in PIPELINES if ours == "graph"]
    figure = matplotlib.figure.Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    ours, peers = ([results[t, who or peer][name]["wall"] for t, peer in rows] for who in ("graph", None))
    places = range(len(rows))
    bars = axes.barh([at - 0.2 for at in places], ours, 0.38, color="#1f6f8b", label="seqio_vocabs, graph engine")
    axes.bar_label(bars, [f"{a:.1f} ({a / b:.1f}×)" for a, b in zip(ours, peers, strict=True)], padding=3)
    label = "stock SeqIO (GPT-2, Qwen: a callback around tokenizers 1.0)"
    axes.bar_label(
        axes.barh([at + 0.2 for at in places], peers, 0.38, color="#b8b8b8", label=label), fmt="%.1f", padding=3
    )
    axes.set_yticks(places, [LABELS[tokenizer] for tokenizer, _ in rows])
    axes.set(xlabel=f"Files to packed batches, MB of {name} per second", xlim=(0, 1.2 * max(ours)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})
