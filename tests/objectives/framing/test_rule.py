"""The rule's other rows: encoder-decoders, joined inputs, mixtures, explicit options, and a real token at id 0."""

import json
import shutil
import warnings

import pytest
import seqio

import seqio_vocabs as sv
from tests import samples, texts, tiny
from tests.helpers import build_caches, demo
from tests.objectives.framing import routes
from tests.references import reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SUM = {"inputs": "2+2=", "targets": "4"}
CHAT = {"messages": [{"role": "user", "content": "Go!"}, {"role": "assistant", "content": "Now!"}]}
BOTH = {"inputs": 16, "targets": 8}
TEXT_TO_TEXT = ["--objective=text_to_text"]


def add(folder, name, vocabulary, objective, *records, **options):
    data = texts.write_jsonl(folder / f"{name}.jsonl", records)
    return sv.add_task(name, {"train": data}, vocabulary, objective, **options)


def first_row(name, converter, lengths=routes.LENGTHS):
    return next(seqio.get_dataset(name, lengths, converter, shuffle=False).as_numpy_iterator())


@pytest.fixture
def bart(tmp_path):
    """BART has RoBERTa's tokenizer."""
    shutil.copytree(samples.path("roberta"), folder := tmp_path / "bart")
    roles = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    (folder / "config.json").write_text(json.dumps(roles))
    return str(folder)


@pytest.mark.xdist_group("roberta")
@pytest.mark.parametrize("words", [1, 40])
def test_bart(bart, words, cli, tmp_path):
    warnings.filterwarnings("ignore", ".*truncated")
    record = {"inputs": "Go!" + " now" * words, "targets": "Yes" + " so" * words}
    converter = sv.EncDecFeatureConverter()
    rows = routes.first_rows(cli, tmp_path, bart, record, "text_to_text", converter, BOTH, TEXT_TO_TEXT)
    inputs, labels = (
        [0, *reference("roberta").encode([record[name]])[0][: length - 2], 2] for name, length in BOTH.items()
    )
    for route, row in rows.items():
        assert row["encoder_input_tokens"][row["encoder_segment_ids"] == 1].tolist() == inputs, route
        assert routes.sequence_of(row) == [2, *labels], route
        assert row["decoder_loss_weights"].sum() == len(labels), route
    assert rows["stream"]["encoder_input_tokens"].tolist() == inputs + [1] * (16 - len(inputs))


@pytest.mark.parametrize("template", ["en_XX A </s>", "A </s> en_XX"], ids=["mBART-50", "mBART"])
def test_a_language_code_around_each_text_is_refused(template, tmp_path):
    tokens = ["<s>", "</s>", "en_XX"]
    ids = {token: len(tiny.byte_bpe()["vocab"]) + number for number, token in enumerate(tokens)}
    slots = [{"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": 0}} for name in template.split()]
    special = {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in ids.items()}
    processor = {"type": "TemplateProcessing", "single": slots, "pair": slots, "special_tokens": special}
    path = tiny.tokenizer_json(tmp_path, added_tokens=list(map(tiny.added, tokens)), post_processor=processor)
    add(tmp_path, "t", sv.load(path, eos_token="</s>"), "text_to_text", SUM)
    with pytest.raises(sv.DataError, match=r"language's code.*start='bos'"):
        first_row("t", sv.EncDecFeatureConverter(), BOTH)
    assert routes.sequence_of(first_row("t", sv.EncDecFeatureConverter(start="bos", bos_id=7), BOTH))[0] == 7


@pytest.mark.parametrize(("kind", "has_bos"), [("Qwen2Tokenizer", False), ("GPT2Tokenizer", True)])
def test_a_bos_that_only_the_models_config_names(kind, has_bos, tmp_path):
    end = len(tiny.byte_bpe()["vocab"])
    tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<|endoftext|>")])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": end, "eos_token_id": end}))
    add(tmp_path, "t", sv.load(tmp_path), "lm", {"text": "Low tide."})
    assert (routes.sequence_of(first_row("t", sv.LMFeatureConverter()))[0] == end) == has_bos


@pytest.mark.xdist_group("smollm2")
def test_no_eos_stands_between_joined_inputs_and_targets(cli, tmp_path):
    source, converter = str(samples.path("smollm2")), sv.DecoderFeatureConverter()
    rows = routes.first_rows(
        cli, tmp_path, source, SUM, "text_to_text", converter, BOTH, TEXT_TO_TEXT, decoder_only=True
    )
    question, answer = reference("smollm2").encode(SUM.values())
    for route, row in rows.items():
        between = [2] * (route in ("stream", "DeterministicDataset"))  # The converters match SeqIO's features.
        assert routes.sequence_of(row) == [*question, *between, *answer, 2], route
        assert row["decoder_target_tokens"][row["decoder_loss_weights"] > 0].tolist() == [*answer, 2], route


@pytest.mark.xdist_group("mistral")
def test_in_a_mixture_only_the_documents_get_a_bos(tmp_path):
    vocabulary = samples.load("mistral", extra_tokens=["<|im_start|>", "<|im_end|>"])
    add(tmp_path, "text", vocabulary, "lm", {"text": "Low tide."})
    add(tmp_path, "chat", vocabulary, sv.Chat(template="chatml"), CHAT)
    add(tmp_path, "labelled", vocabulary, "tokens", {"input_ids": [7, 8, 9], "labels": [-100, 8, 9]})
    add(tmp_path, "plain", vocabulary, "tokens", {"input_ids": [17, 18, 19]})
    names = ["text", "chat", "labelled", "plain"]
    sv.add_mixture("all", dict.fromkeys(names, 1))
    build_caches(tmp_path / "cache")
    chat = sv.encode_chat(vocabulary, CHAT["messages"], template="chatml")[0].tolist()
    expected = {(1, *reference("mistral").encode(["Low tide."])[0], 2), tuple(chat), (7, 8, 9), (1, 17, 18, 19)}
    assert chat[0] == vocabulary.token_to_id("<|im_start|>")

    converter, lengths = sv.LMFeatureConverter(max_segments=1), {"targets": 32}
    streamed = seqio.get_dataset("all", lengths, converter, num_epochs=None, seed=0).take(60).as_numpy_iterator()
    opened = sv.open_dataset({tmp_path / "cache" / name: 1 for name in names}, lengths)
    registered = sv.DeterministicDataset("all", lengths, converter)
    for rows in streamed, (opened[i] for i in range(60)), (registered[i] for i in range(60)):
        assert {tuple(routes.sequence_of(row)) for row in rows} == expected


@pytest.mark.xdist_group("mistral")
def test_an_explicit_option_wins(tmp_path):
    add(tmp_path, "t", samples.load("mistral"), "lm", {"text": "Low tide."})
    build_caches(tmp_path / "cache")
    ids = [*reference("mistral").encode(["Low tide."])[0], 2]
    for options, before in ({"start": "first_token"}, []), ({"bos_id": 9}, [9]), ({"pad_id": 5}, [1]):
        opened = sv.open_dataset(tmp_path / "cache" / "t", routes.LENGTHS, **options)[0]
        for row in opened, first_row("t", sv.LMFeatureConverter(**options)):
            assert routes.sequence_of(row) == before + ids
            assert row["decoder_target_tokens"][-1] == options.get("pad_id", 0)


def test_a_new_dataset_has_order_version_2(tmp_path):
    add(tmp_path, "t", demo(), "lm", {"text": "Low tide."})
    build_caches(tmp_path / "cache")
    batches = sv.DeterministicDataset("t", routes.LENGTHS, sv.LMFeatureConverter(), batch_size=1).batches()
    assert batches.get_state()["settings"]["order_version"] == 2


def by_hand(vocabulary, folder):
    (folder / "a.txt").write_text("Go! Now\n")
    steps = [seqio.map_over_dataset(lambda line: {"targets": line}), seqio.preprocessors.tokenize_and_append_eos]
    source = seqio.TextLineDataSource({"train": str(folder / "a.txt")})
    seqio.TaskRegistry.add("t", source, {"targets": seqio.Feature(vocabulary)}, steps)


@pytest.mark.xdist_group("gpt2")
@pytest.mark.parametrize("is_handwritten", [False, True])
def test_a_real_token_at_id_0_is_refused_only_where_it_would_be_dropped(is_handwritten, tmp_path):
    vocabulary = samples.load("gpt2")
    if is_handwritten:
        by_hand(vocabulary, tmp_path)
    else:
        add(tmp_path, "t", vocabulary, "lm", {"text": "Go! Now"})
    row = first_row("t", sv.LMFeatureConverter())
    assert routes.sequence_of(row) == [50256, *reference("gpt2").encode(["Go! Now"])[0], 50256]
    assert row["decoder_loss_weights"][:5].tolist() == [1, 1, 1, 1, 0] and row["decoder_target_tokens"][1] == 0

    with pytest.raises(sv.Error, match=r"LMFeatureConverter.*t5_start_tokens"):
        first_row("t", seqio.LMFeatureConverter())
    as_t5x = {"__name__": "t5x.utils", "seqio": seqio, "converter": sv.LMFeatureConverter()}
    with pytest.raises(sv.Error, match=r"T5X.*t5_start_tokens"):
        eval("seqio.get_dataset('t', {'targets': 8}, converter)", as_t5x)


def test_a_task_without_one_of_our_vocabularies_is_left_alone(tmp_path):
    by_hand(seqio.ByteVocabulary(), tmp_path)
    ours, theirs = first_row("t", sv.LMFeatureConverter()), first_row("t", seqio.LMFeatureConverter())
    assert {name: x.tolist() for name, x in ours.items()} == {name: x.tolist() for name, x in theirs.items()}


@pytest.mark.xdist_group("smollm2")
def test_seqios_converter_is_refused_a_conversation(tmp_path):
    add(tmp_path, "t", samples.load("smollm2", t5_start_tokens=True, pad_token="<pad>"), "chat", CHAT)
    with pytest.raises(sv.DataError, match=r"every token would have loss.*seqio_vocabs.LMFeatureConverter"):
        first_row("t", seqio.LMFeatureConverter())
