"""What the rows hold, for every objective."""

import collections
import itertools

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from tests.deterministic.corpus import BOTH, LM, MARKERS, PER_TOPIC, TOPICS, all_segments, document_ids, segments
from tests.helpers import EOS, demo, listed

pytestmark = [
    pytest.mark.usefixtures("cached"),
    pytest.mark.filterwarnings("ignore:At the lengths", "ignore:Under order version 1"),
]


def epochs(task, lengths, converter, count=2, **options):
    """The rows of each epoch."""
    ends = [len(sv.DeterministicDataset(task, lengths, converter, num_epochs=n + 1, **options)) for n in range(count)]
    rows = sv.DeterministicDataset(task, lengths, converter, **options)
    return rows, [rows.__getitems__(range(start, end)) for start, end in itertools.pairwise([0, *ends])]


def pieces(length):
    return sorted(ids[at : at + length] for ids in document_ids() for at in range(0, len(ids), length))


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize("packing", ["sequential", "best_fit", "concat"])
def test_each_token_comes_once_in_each_epoch(packing, shuffle):
    converter = sv.LMFeatureConverter(packing=packing)
    rows, (first, second) = epochs("lm", LM, converter, shuffle=shuffle, batch_size=4)
    for start, epoch in (0, first), (len(first), second):
        parts = []
        for number, row in enumerate(epoch, start):
            origins = rows.origins(number)
            assert segments(row) == [document_ids()[x.document][x.start : x.end] for x in origins]
            parts += [(x.document, place) for x in origins for place in range(x.start, x.end)]
        assert sorted(parts) == [(n, place) for n, ids in enumerate(document_ids()) for place in range(len(ids))]
    assert (all_segments(first) != all_segments(second)) == bool(shuffle)
    padding = np.mean([row["decoder_segment_ids"] == 0 for row in first])
    assert (
        padding
        < {"sequential": 0.4, "best_fit": 0.03 if shuffle == "blocks" else 0.01, "concat": 1 / len(first)}[packing]
    )


def test_the_shuffle_is_over_all_the_data_and_the_seed_decides_it():
    rows, other = (sv.DeterministicDataset("lm", LM, sv.LMFeatureConverter(packing="best_fit"), seed=n) for n in (0, 1))
    for step in 0, 5, 10**9:
        topics = {x.document // PER_TOPIC for row in range(64) for x in rows.origins(step * 64 + row)}
        assert len(topics) >= TOPICS - 3
    assert not np.array_equal(rows.batch(0, 8)["decoder_target_tokens"], other.batch(0, 8)["decoder_target_tokens"])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    ("task", "lengths", "converter", "options"),
    [
        ("lm", LM, sv.LMFeatureConverter, {}),
        ("lm", LM, sv.LMFeatureConverter, {"start": "first_token", "pad_id": 3}),
        ("lm", LM, sv.LMFeatureConverter, {"packing": "concat", "bos_id": 7}),
        ("lm", LM, sv.LMFeatureConverter, {"packing": "concat", "start": "first_token"}),
        ("tokens", LM, sv.LMFeatureConverter, {"packing": "concat"}),
        ("chat", {"targets": 48}, sv.DecoderFeatureConverter, {}),
        ("pairs", {"inputs": 16, "targets": 12}, sv.EncDecFeatureConverter, {}),
        ("pairs", BOTH, sv.DecoderFeatureConverter, {}),
        ("pairs", BOTH, sv.DecoderFeatureConverter, {"start": "first_token"}),
        ("preference", {"targets": 24}, sv.PreferenceFeatureConverter, {}),
    ],
)
def test_unshuffled_rows_are_those_of_the_stream(task, lengths, converter, options, pack):
    converter = converter(pack=pack, **options)
    stream = converter(seqio.get_mixture_or_task(task).get_dataset(lengths, shuffle=False), lengths)
    # A stream cuts a long document at the length before "concat" joins the pieces, as order version 1 does.
    version = 1 if options.get("packing") == "concat" else 2
    rows = sv.DeterministicDataset(task, lengths, converter, shuffle=False, num_epochs=1, order_version=version)
    expected, found = next(stream.batch(10**5).as_numpy_iterator()), rows.batch(0, len(rows))
    assert expected.keys() == found.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, name, strict=True)


def test_seqios_own_converter_serves():
    converter = seqio.EncDecFeatureConverter(pack=False)
    expected = listed(converter(seqio.get_mixture_or_task("pairs").get_dataset(BOTH, shuffle=False), BOTH).take(1))
    row = sv.DeterministicDataset("pairs", BOTH, converter, shuffle=False)[0]
    assert [{name: x.tolist() for name, x in row.items()}] == expected


def test_span_corruption_loses_no_token_and_draws_new_noise():
    sentinels = {demo(extra_tokens=MARKERS).sentinel_id(index) for index in range(100)}
    rows, both = epochs("spans", BOTH, sv.EncDecFeatureConverter(pack=False), shuffle=False)
    for epoch in both:
        restored, masked = [], 0
        for row in epoch:
            inputs, targets = (
                np.trim_zeros(row[f"{x}_tokens"])[:-1].tolist() for x in ("encoder_input", "decoder_target")
            )
            runs = np.split(targets, np.flatnonzero(np.isin(targets, list(sentinels))))[1:]
            spans = {run[0]: run.tolist() for run in runs}
            restored += [id for given in inputs for id in (spans[given][1:] if given in sentinels else [given])]
            masked += len(targets) - len(spans)
        assert restored == list(itertools.chain(*document_ids()))
        assert masked / len(restored) == pytest.approx(0.15, abs=0.005)
    same = [np.array_equal(a["decoder_target_tokens"], b["decoder_target_tokens"]) for a, b in zip(*both, strict=True)]
    # The last window is too short to be masked in many ways.
    assert not any(same[:-1])
    assert rows.origins(0)[0][:3] == ("spans", 0, 0)


def test_shuffled_span_corruption_keeps_every_token():
    vocabulary = demo(extra_tokens=MARKERS)
    added = {EOS, *map(vocabulary.sentinel_id, range(100))}
    expected = collections.Counter(id for ids in document_ids() for id in ids if id != EOS)
    for epoch in epochs("spans", BOTH, sv.EncDecFeatureConverter(packing="best_fit"))[1]:
        both = all_segments(epoch) + all_segments(epoch, "encoder_input_tokens")
        assert collections.Counter(id for ids in both for id in ids if id not in added) == expected


@pytest.mark.parametrize("converter", [sv.EncDecFeatureConverter, sv.DecoderFeatureConverter])
def test_prefix_lm_cuts_anew_in_each_epoch(converter):
    found = []
    for epoch in epochs("prefix", BOTH, converter(packing="best_fit"), count=3)[1]:
        targets = all_segments(epoch)
        if converter is sv.EncDecFeatureConverter:
            found.append(sorted(targets))
            # A piece of one token has no inputs.
            sides = ((segments(row, "encoder_input_tokens"), segments(row)) for row in epoch)
            targets = [a + b for pair in sides for a, b in itertools.zip_longest(*pair, fillvalue=[])]
        else:
            found.append(sorted(all_segments(epoch, "decoder_loss_weights")))
        assert sorted(targets) == pieces(96)
    assert found[0] != found[1] != found[2]


def test_a_users_objective_gets_new_chances_in_each_epoch():
    _, (first, second) = epochs("rotated", LM, sv.LMFeatureConverter(packing="best_fit"))
    assert sorted(all_segments(first)) != sorted(all_segments(second))
    for epoch in first, second:
        assert sorted(map(sorted, all_segments(epoch))) == sorted(map(sorted, pieces(128)))


def test_a_users_objective_may_draw_its_sizes():
    rows, (first, second) = epochs("cropped", LM, sv.LMFeatureConverter(packing="best_fit"))
    assert sorted(all_segments(first)) != sorted(all_segments(second))
    documents = [x.document for row in range(len(first), len(first) + len(second)) for x in rows.origins(row)]
    assert sorted(documents) == list(range(len(document_ids())))
    assert all(document_ids()[n][: len(ids)] == ids for n, ids in zip(documents, all_segments(second), strict=True))


def test_what_is_truncated_or_dropped_is_said():
    task, lengths = seqio.get_mixture_or_task("chat"), {"targets": 32}
    examples = listed(task.get_dataset(lengths, shuffle=False))
    with pytest.warns(UserWarning, match="dropped_examples"):
        counts = sv.DeterministicDataset(task, lengths, sv.LMFeatureConverter()).counts()["chat"]
    assert counts["examples"] == len(examples) == len(document_ids()) - counts["dropped_examples"]
    assert counts["truncated_tokens"] == task.counts()["truncated_tokens"] > 0


def test_what_is_cut_of_a_users_examples_is_said():
    with pytest.warns(UserWarning, match="truncated_tokens"):
        counts = sv.DeterministicDataset("cropped", {"targets": 8}, sv.LMFeatureConverter()).counts()["cropped"]
    assert counts["truncated_tokens"] > counts["truncated_examples"] > 100


def test_an_objective_that_joins_documents_is_refused():
    class Joining(sv.LM):
        def shape_batch(self, examples, lengths, tokenizer, rngs):
            return examples[:1]

    source = seqio.get_mixture_or_task("lm").recipe.source.given_patterns
    task = sv.add_task("joining", source, demo(extra_tokens=MARKERS), Joining(), cache_name="lm")
    with pytest.raises(sv.DataError, match="packing='concat'"):
        sv.DeterministicDataset(task, LM, sv.LMFeatureConverter())


def test_an_origin_leads_to_the_document_and_its_kept_fields():
    rows = sv.DeterministicDataset("pairs", BOTH, sv.EncDecFeatureConverter(packing="best_fit"))
    origins = rows.origins(12345)
    assert [rows.document(origin)["id"] for origin in origins] == [origin.document for origin in origins]
    assert [rows.document(origin)["targets"].tolist() for origin in origins] == segments(rows[12345])
