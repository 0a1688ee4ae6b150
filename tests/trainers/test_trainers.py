"""transformers' loss on packed rows, PyTorch's loaders, and the loader for MaxText."""

import itertools
import json
import types

import numpy as np
import pytest

import seqio_vocabs as sv
from seqio_vocabs.trainers import maxtext_run, maxtext_start
from tests import samples, texts
from tests.deterministic.corpus import BOTH, LM
from tests.helpers import build_caches

pytestmark = pytest.mark.filterwarnings("ignore:At the lengths")
TARGETS = "decoder_target_tokens"
STAGES = [sv.Stage(3, batch_size=8, lengths={"targets": 96})]


@pytest.mark.transformers
def test_smollm2s_loss_on_a_packed_batch_is_that_of_its_documents_alone(tmp_path):
    import torch
    import transformers

    name, documents = samples.HUB["smollm2"], [text[: 30 + 9 * n] for n, text in enumerate(texts.english()[:7])]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    library = transformers.AutoTokenizer.from_pretrained(name)
    whole = [torch.tensor([[library.bos_token_id, *library.encode(x), library.eos_token_id]]) for x in documents]
    counts = [ids.shape[1] - 1 for ids in whole]
    alone = np.average([model(ids, labels=ids).loss for ids in whole], weights=counts)

    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", documents)}
    sv.add_task("t", source, samples.load("smollm2"), "lm")
    build_caches(tmp_path)
    # After a BOS the longest document fills a row, so that a row's last place has loss.
    rows = sv.open_dataset(tmp_path / "t", {"targets": max(counts)}, num_epochs=1, start="bos")
    assert len(rows) < len(documents)
    for batch in rows.batch(0, len(rows)), [rows[number] for number in range(len(rows))]:
        arguments = sv.as_transformers(batch, model)
        assert model(**arguments).loss.item() == pytest.approx(alone, abs=1e-4)
    bounds = arguments["cu_seq_lens_q"].tolist()
    has_loss = arguments["shift_labels"].ravel() != -100
    assert sorted(end - start for start, end in itertools.pairwise(bounds) if has_loss[start]) == sorted(counts)
    assert bounds[-1] == len(has_loss) and arguments["max_length_q"] == max(counts)


def test_as_transformers_refuses_what_a_causal_model_would_lose(folder):
    with pytest.raises(sv.DataError, match="other than 0 and 1"):
        sv.as_transformers(sv.open_dataset(folder / "cache" / "chat", LM).batch(0, 64))
    with pytest.raises(sv.DataError, match="Pass the model, or open the dataset with packing"):
        sv.as_transformers(sv.open_dataset(folder / "cache" / "pairs", BOTH, packing=None)[0])
    with pytest.raises(sv.DataError, match="remove_unused_columns"):
        sv.as_transformers([{}])


@pytest.mark.transformers
def test_a_loaders_workers_read_a_ranks_part_through_stages_and_its_state_loads_on_other_ranks(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(shard_info, **options):
        rows = sv.open_dataset(folder / "cache" / "lm", LM, batch_size=4, steps=7, **options)
        steps = rows.by_step(shard_info=shard_info)
        return rows, StatefulDataLoader(steps, None, sampler=steps.sampler(), num_workers=2)

    _, first = loader((1, 2))
    found = list(itertools.islice(first, 2))
    rows, second = loader((3, 4), stages=STAGES)
    second.load_state_dict(state := first.state_dict())
    expected = [rows.batch(step, shard_info=(1, 2) if step < 2 else (3, 4)) for step in range(7)]
    assert [batch[TARGETS].tolist() for batch in [*found, *second]] == [x[TARGETS].tolist() for x in expected]
    _, other = loader((1, 2), seed=1)
    other.load_state_dict(state)
    with pytest.raises(sv.DataError, match="seed was 0 and is 1"):
        next(iter(other))


def test_a_samplers_state_goes_on_in_its_order(cached, folder):
    converter = sv.LMFeatureConverter(packing="concat", start="first_token")
    old = sv.DeterministicDataset("lm", LM, converter, batch_size=4, order_version=1)
    steps = sv.open_dataset(folder / "cache" / "lm", LM, packing="concat", batch_size=4).by_step()
    before = steps[5][TARGETS].tolist()
    (keys := iter(steps.sampler())).load_state_dict(old.batches(start_step=5).get_state())
    assert steps[next(keys)][TARGETS].tolist() == old.batch(5)[TARGETS].tolist() != before


def test_maxtexts_loader_begins_anew_resumes_and_stops_at_another_shape(folder):
    rows = sv.open_dataset(folder / "cache" / "lm", LM, batch_size=4, stages=STAGES)
    loader = maxtext_run.MaxTextLoader(rows, 4, LM["targets"])
    for _ in range(2):
        iterator = iter(loader)
        found = [batch["targets"].tolist() for batch in itertools.islice(iterator, 3)]
        assert found == [rows.batch(step)[TARGETS].tolist() for step in range(3)]
    state = json.loads(json.dumps(iterator.get_state()))
    assert iterator.has_given_its_last
    with pytest.raises(sv.DataError, match="Step 3 has 8 rows of 96 tokens, and MaxText is set to 4 of 128"):
        next(iterator)
    (hooks := maxtext_run._Hooks(rows, None))._iterator = iterator
    with pytest.raises(sv.DataError, match="Step 3"):
        hooks.train_loop(lambda: "MaxText has swallowed it")
    (later := iter(maxtext_run.MaxTextLoader(rows, 8, 96))).set_state(state)
    assert next(later)["targets"].tolist() == rows.batch(3)[TARGETS].tolist()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"dataset_type": "hf"}, "doesn't save the data's state"),
        ({"enable_rampup_batch_size": True}, "use a Stage"),
        ({"packing": False}, "packing=true"),
        ({"max_segments_per_seq": 32}, "max_segments=32"),
        ({"vocab_size": 100}, "vocab_size is 100"),
    ],
)
def test_maxtexts_settings_that_dont_fit_are_refused(folder, setting, message):
    rows = sv.open_dataset(folder / "cache" / "lm", LM)
    config = {"dataset_type": "grain", "enable_rampup_batch_size": False, "packing": True}
    config |= {"max_segments_per_seq": -1, "vocab_size": 32000}
    maxtext_run._check(types.SimpleNamespace(**config), rows, 4, 4)
    with pytest.raises(sv.DataError, match=message):
        maxtext_run._check(types.SimpleNamespace(**config | setting), rows, 4, 4)


@pytest.mark.parametrize(
    ("files", "has_record", "data_step"),
    [
        (["items/x", "_CHECKPOINT_METADATA", "iter/process_0.json"], True, 4),  # An ordinary checkpoint.
        (["items/x", "_CHECKPOINT_METADATA", "iter/process_0-of-1.json"], False, 0),  # Of MaxText's own Grain pipeline.
        (["items/x", "_CHECKPOINT_METADATA"], False, 0),  # Of any other data.
        (["state/x", "_CHECKPOINT_METADATA"], True, 7),  # An emergency checkpoint.
        ([], True, 7),  # One on a host's own disk.
        ([], False, 10),
    ],
)
def test_the_position_in_the_data_follows_from_maxtexts_step(folder, tmp_path, files, has_record, data_step):
    def batches(step=0, **options):
        return sv.open_dataset(folder / "cache" / "lm", LM, batch_size=4, **options).batches(start_step=step)

    checkpoint = tmp_path / "checkpoints" / "9"
    for file in (checkpoint / name for name in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(batches(4).get_state()))
    if has_record:
        maxtext_start.write_record(f"{checkpoint.parent}/", batches(), step=3)
        with pytest.raises(sv.DataError, match=r"seed was 0 and is 1.*load_parameters_path"):
            maxtext_start.go_on(batches(seed=1), 10, str(checkpoint))
    maxtext_start.go_on(found := batches(), 10, str(checkpoint / "items"))
    assert found.step == data_step
