"""A Task's step from records to tokens. The objectives that only tokenize strings run as TensorFlow ops."""

from collections.abc import Callable, Mapping

import seqio
import tensorflow as tf

from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives import encoding
from seqio_vocabs.objectives.text_to_text import FieldTemplate, TextToText
from seqio_vocabs.seqio_adapters.stream import id_zero
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    has_batches,
    map_in_parallel,
    size_of,
    to_batches,
    to_examples,
)
from seqio_vocabs.seqio_adapters.stream.columns import map_in_python
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures, id_features, own_vocabulary
from seqio_vocabs.seqio_adapters.stream.file_source import FileSource
from seqio_vocabs.seqio_adapters.stream.foreign_source import ForeignSource
from seqio_vocabs.seqio_adapters.stream.plain_text import PlainText
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.seqio_adapters.stream.tokens import append_eos
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.sources.selection import KEPT, ORIGIN
from seqio_vocabs.sources.source import Tally


def _encodes_in_graph(recipe: TaskRecipe) -> bool:
    return encoding.encodes_in_graph(recipe.objective, recipe.tokenizer)


def engine_of(recipe: TaskRecipe) -> str:
    """What tokenizes a Task's stream: "compiled", "python" or "graph"."""
    stays_in_graph = _encodes_in_graph(recipe) and not isinstance(recipe.source, FileSource)
    return recipe.vocabulary.engine if stays_in_graph else recipe.vocabulary.engine_in_python


class Encode:
    """A SeqIO preprocessor. It takes its vocabularies from `output_features`, so SeqIO's helpers can swap them."""

    __name__ = "encode"

    def __init__(self, recipe: TaskRecipe) -> None:
        self._recipe = recipe
        self.plain_text = PlainText(recipe)

    def __call__(self, dataset: Dataset, output_features: SeqioFeatures) -> Dataset:
        source, spec = self._recipe.source, dataset.element_spec
        if isinstance(spec, Mapping) and (
            ORIGIN in spec or (has_batches(dataset) and spec.keys() == source.columns.keys())
        ):
            return to_examples(self.batches(to_batches(dataset), output_features))
        # The records of a `seqio.DataSource`, which a helper may also have put in place of our files.
        if not isinstance(source, ForeignSource):
            source = ForeignSource(source.data_source, source.selection, self._recipe.name)
        return to_examples(self.batches(source.select(dataset), output_features))

    def batches(self, records: Dataset, features: SeqioFeatures, is_endless: bool = False) -> Dataset:
        recipe = self._recipe
        encode = self._as_tf_ops(features, is_endless) if _encodes_in_graph(recipe) else self._in_python(features)
        return map_in_parallel(records, lambda batch: id_zero.checked_batch(recipe, encode(batch), features))

    def check_first_record(self, split: str) -> None:
        """The commonest mistakes show in it, and an error is plainer here than out of tf.data."""
        recipe, source = self._recipe, self._recipe.source
        if isinstance(source, FileSource) and not encoding.encodes_plain_text(recipe.objective):
            tally = Tally(source.tally.skipped)
            row = next(row for part in source.list_parts(split) for row in source.rows(part, tally))
            block = source.as_block([[value] for value in row])
            encoding.encode_block(recipe.objective, recipe.tokenizer, block, source, tally)

    def _as_tf_ops(self, features: SeqioFeatures, is_endless: bool) -> Callable[[Batch], Batch]:
        """Over files, Python reads the data anyway, so the op that tokenizes may call back to a faster engine."""
        recipe, objective = self._recipe, self._recipe.objective

        def ids_of(texts: tf.Tensor, feature: seqio.Feature, add_eos: bool) -> tf.RaggedTensor:
            vocabulary = feature.vocabulary
            if isinstance(vocabulary, TokenizerVocabulary) and isinstance(recipe.source, FileSource):
                vocabulary = vocabulary._on_faster_engine()
            options = (
                {"parse_special_tokens": bool(recipe.parse_special_tokens)}
                if isinstance(vocabulary, Vocabulary)
                else {}
            )
            ids = vocabulary.encode_tf(texts, **options)
            return append_eos(ids, vocabulary) if add_eos else ids

        def kept_fields(batch: Batch) -> Batch:
            return {name.removeprefix(KEPT): column for name, column in batch.items() if name.startswith(KEPT)}

        if isinstance(objective, TextToText):

            def encode_templates(batch: Batch) -> Batch:
                encoded = kept_fields(batch)
                for name, template in objective._templates().items():
                    text = encoded[f"{name}_pretokenized"] = _filled(template, objective._list_in(template), batch)
                    encoded[name] = ids_of(text, features[name], features[name].add_eos)
                return encoded

            return encode_templates
        tidy = self.plain_text.step(is_endless)

        def encode_documents(batch: Batch) -> Batch:
            feature = features.get("targets") or next(iter(id_features(features, recipe).values()))
            texts = batch[next(iter(objective.fields()))]
            return tidy(texts, kept_fields(batch) | {"targets": ids_of(texts, feature, True)})

        return encode_documents

    def _in_python(self, features: SeqioFeatures) -> Callable[[Batch], Batch]:
        objective, source = self._recipe.objective, self._recipe.source
        tokenizer = (
            own_vocabulary(features, self._recipe)._fastest_tokenizer().parsing(self._recipe.parse_special_tokens)
        )
        columns = encoding.columns_of(objective.encoded_features(tokenizer)) | source.kept_columns

        def encode(block: Block) -> Block:
            return encoding.encode_block(objective, tokenizer, block, source, source.tally)

        return lambda batch: map_in_python(encode, batch, columns)


def _filled(template: FieldTemplate, listed: str | None, batch: Batch) -> tf.Tensor | tf.RaggedTensor:
    records = tf.range(size_of(batch)) if listed is None else batch[listed].value_rowids()
    pieces = [tf.fill(tf.shape(records), "")]
    for text, field in template:
        pieces.append(text)
        if field:
            pieces.append(batch[field].values if field == listed else tf.gather(batch[field], records))
    return tf.strings.join(pieces) if listed is None else batch[listed].with_values(tf.strings.join(pieces))
