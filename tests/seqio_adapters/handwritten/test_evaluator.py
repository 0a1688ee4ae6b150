"""Three kinds of evaluation, each written with stock SeqIO and `t5`, and again with `add_task`."""

import functools
import importlib
import sys
import types
import unittest.mock
import zlib

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import DEMO_MODEL, build_caches, demo, examples, t5_preprocessors

pytestmark = pytest.mark.slow

LENGTHS = {"inputs": 96, "targets": 12}
STOCK = seqio.SentencePieceVocabulary(DEMO_MODEL, 100)
ANIMALS = ["otter", "sea otter", "crab", "the shore crab", "seal", "a grey seal", "gull"]


@pytest.fixture(scope="module")
def t5():
    """Its metrics and postprocessors, without its `__init__` files, which would import Mesh TensorFlow."""
    root, modules = samples.from_package("t5==0.9.4", "t5/evaluation/").parent, {}
    samples.from_package("t5==0.9.4", "t5/data/postprocessors.py")
    for name in "t5", "t5.data", "t5.evaluation":
        modules[name] = types.ModuleType(name)
        modules[name].__path__ = [str(root.joinpath(*name.split(".")[1:]))]
    # Only BLEU, ROUGE and other metrics that no test here calls need these.
    unused = "editdistance sacrebleu scipy.stats sklearn sklearn.metrics rouge_score"
    modules |= {name: unittest.mock.NonCallableMock() for name in unused.split() if name not in sys.modules}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        metrics, postprocessors = map(importlib.import_module, ("t5.evaluation.metrics", "t5.data.postprocessors"))
    return types.SimpleNamespace(metrics=metrics, postprocessors=postprocessors, preprocessors=t5_preprocessors())


def stock_source(splits):
    def read(split, shuffle_files, seed=None):
        first = splits[split][0]
        spec = tf.nest.map_structure(
            lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype), {k: _tensors(v) for k, v in first.items()}
        )
        return tf.data.Dataset.from_generator(lambda: iter(splits[split]), output_signature=spec)

    return seqio.FunctionDataSource(read, list(splits))


def _tensors(value):
    return {key: _tensors(inner) for key, inner in value.items()} if isinstance(value, dict) else tf.constant(value)


def stock_task(source, step, **evaluation):
    steps = [step, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
    features = dict.fromkeys(LENGTHS, seqio.Feature(STOCK))
    return seqio.TaskRegistry.add("stock", source, features, steps, **evaluation)


def evaluate(name, converter, **options):
    """The scores of a stand-in model, whose answers depend on every token that it is given."""

    def digests(dataset, *features):
        rows = dataset.as_numpy_iterator()
        return [(index, zlib.crc32(b"".join(row[name].tobytes() for name in features))) for index, row in rows]

    def predict(dataset):
        answers = [(i, STOCK.encode(ANIMALS[x % 7])) for i, x in digests(dataset, "encoder_input_tokens")]
        return [(index, np.pad(ids, (0, 12 - len(ids)))) for index, ids in answers]

    def score(dataset):
        features = "encoder_input_tokens", "decoder_target_tokens", "decoder_input_tokens", "decoder_loss_weights"
        return [(index, -x / 2**32) for index, x in digests(dataset, *features)]

    evaluator = seqio.Evaluator(name, converter(pack=False), "validation", **options)
    metrics, _ = evaluator.evaluate(compute_metrics=True, step=0, predict_fn=predict, score_fn=score)
    return metrics.result()[name]


def assert_same(ours, stock, kept, tmp_path):
    def listed(task):
        names = [*LENGTHS, "inputs_pretokenized", "targets_pretokenized", *kept]
        return [{name: example[name] for name in names} for example in examples(task, LENGTHS, split="validation")]

    assert listed(ours) == listed(stock)
    expected = evaluate("stock", seqio.EncDecFeatureConverter, sequence_length=LENGTHS)
    assert all(0 < value < 100 for value in expected.values())
    assert evaluate("ours", sv.EncDecFeatureConverter, sequence_length=LENGTHS) == expected
    # Without lengths, the Evaluator takes those of the longest examples.
    assert evaluate("ours", seqio.EncDecFeatureConverter) == evaluate("stock", seqio.EncDecFeatureConverter)
    if ours.supports_caching:
        build_caches(tmp_path / "cache", "--tasks=ours")
        cached = evaluate("ours", sv.EncDecFeatureConverter, sequence_length=LENGTHS, use_cached=True)
        assert cached == pytest.approx(expected)


def test_question_answering_with_several_reference_answers(t5, tmp_path):
    records = [
        {
            "id": f"q{n}",
            "question": f"Who is number {n}",
            "context": " ".join(filter(str.isalpha, texts.english()[n].split()[: 3 * n + 5])),
            "answers": {"text": ANIMALS[n % 5 :][: 1 + n % 3]},
        }
        for n in range(30)
    ]
    evaluation = {"postprocess_fn": t5.postprocessors.qa, "metric_fns": [t5.metrics.squad]}
    stock = stock_task(stock_source({"validation": records}), t5.preprocessors.squad, **evaluation)
    ours = sv.add_task(
        "ours",
        {"validation": texts.write_jsonl(tmp_path / "a.jsonl", records)},
        demo(),
        sv.TextToText("question: {question} context: {context}", "{answers[0]}", **evaluation),
        preprocess=lambda record: record | {"answers": record["answers"]["text"]},
        keep_fields=["id", "answers"],
    )
    assert_same(ours, stock, ["id", "answers"], tmp_path)
    assert ours.counts()["truncated_examples"]


def test_rank_classification(t5, tmp_path):
    records = [
        {"id": n, "premise": f"Animal {n} swims", "a": ANIMALS[n % 7], "b": "gull", "c": "eel", "label": n % 3}
        for n in range(30)
    ]
    evaluation = {
        "postprocess_fn": t5.postprocessors.rank_classification,
        "metric_fns": [functools.partial(t5.metrics.rank_classification, normalize_by_target_length=True)],
    }
    formats = {"inputs_formats": "{premise} and is a", "targets_formats": ["{a}", "{b}", "{c}"]}
    step = functools.partial(t5.preprocessors.rank_classification_formatter, **formats)
    stock = stock_task(stock_source({"validation": records}), step, **evaluation)

    def choices(record):
        for index, name in enumerate("abc"):
            yield record | {
                "choice": record[name],
                "idx": [record["id"], index],
                "is_correct": index == record["label"],
            }

    ours = sv.add_task(
        "ours",
        {"validation": texts.write_jsonl(tmp_path / "a.jsonl", records)},
        demo(),
        sv.TextToText("{premise} and is a", "{choice}", **evaluation),
        preprocess=choices,
        keep_fields=["idx", "is_correct"],
    )
    assert_same(ours, stock, ["idx", "is_correct"], tmp_path)


@pytest.mark.parametrize("shots_from", ["SeqIO's source", "a file"])
def test_few_shot_templates(t5, tmp_path, shots_from):
    pairs = [{"inputs": f"Who is number {n}?", "targets": ANIMALS[n % 7]} for n in range(50)]
    is_fixed = shots_from == "a file"
    both = stock_source({"train": pairs[:10], "validation": pairs[10:]})
    source = seqio.experimental.FewshotDataSource(both, num_shots=2, eval_on_fixed_exemplars=is_fixed)
    step = functools.partial(seqio.experimental.fewshot_preprocessor, inputs_prefix="Q: ", targets_prefix="\nA: ")
    stock = stock_task(source, step, metric_fns=[t5.metrics.sequence_accuracy], postprocess_fn=None)
    fixed = next(source.get_dataset("validation", shuffle=False).as_numpy_iterator())["train"]
    fixed = {name: [text.decode() for text in column] for name, column in fixed.items()}

    def with_shots(record):
        shots, asked = (fixed, record) if is_fixed else (record["train"], record["eval"])
        return asked | {"shots": "".join(map("Q: {}\nA: {}\n\n".format, shots["inputs"], shots["targets"]))}

    ours = sv.add_task(
        "ours",
        {"validation": texts.write_jsonl(tmp_path / "a.jsonl", pairs[10:])} if is_fixed else source,
        demo(),
        sv.TextToText("{shots}Q: {inputs}\nA:", metric_fns=[t5.metrics.sequence_accuracy], postprocess_fn=None),
        preprocess=with_shots,
    )
    assert_same(ours, stock, [], tmp_path)
