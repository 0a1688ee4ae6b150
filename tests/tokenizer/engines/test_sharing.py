"""What tokenizers in one process share, and what they must not."""

import concurrent.futures
import subprocess
import sys
import threading

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.graph import resources
from seqio_vocabs.tokenizer.formats import reading
from tests import tiny


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_decode_doesnt_wait_while_another_vocabulary_loads(tmp_path, monkeypatch, engine):
    began, may_end, read = threading.Event(), threading.Event(), reading._READERS["tokenizer.json"]

    def read_slowly(files):
        began.set()
        may_end.wait()
        return read(files)

    monkeypatch.setitem(reading._READERS, "tokenizer.json", read_slowly)
    other = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added(f"<slow {engine}>")])
    # It reads its file on first use, so all its own work comes while the other loads.
    ours = sv.SentencePieceVocabulary(tiny.sentencepiece_model(tmp_path), extra_tokens=[f"<{engine}>"], engine=engine)

    def use():
        return ours.decode(ours.encode("the tide")), ours.decode_tf(ours.encode_tf("the tide")).numpy()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            loading = pool.submit(sv.load, other, engine=engine)
            assert began.wait(60)
            assert pool.submit(use).result(60) == ("the tide", b"the tide") and not loading.done()
        finally:
            may_end.set()


def test_layouts_share_their_tables(tmp_path):
    path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<shared>")])

    def new_tables(**options):
        before = dict(resources._handles)
        vocabulary = sv.load(path, engine="graph", **options)
        tf.data.Dataset.from_tensors("kelp").map(vocabulary.encode_tf)
        made = [resources._trackables[key] for key in resources._trackables if key not in before]
        return vocabulary, [int(table.size()) if hasattr(table, "size") else "a kernel" for table in made]

    first, entries = new_tables()
    assert len(entries) > 1
    for size in 512, 640, 768:
        wider, entries = new_tables(embedding_size=size)
        assert (wider.embedding_size, entries) == (size, [])
        assert wider.as_tokenizer()._tables is first.as_tokenizer()._tables
    # Another layout has a table of its own only for its added tokens: these, the file's, and a new pad.
    assert new_tables(extra_ids=3, eos_token="<shared>", t5_start_tokens=True)[1] == [5]


_WITHOUT_TENSORFLOW = """
import pickle, sys, warnings
import seqio_vocabs as sv
warnings.simplefilter("ignore")
for path in sys.argv[1:]:
    tokenizer = sv.Tokenizer.load(path, extra_ids=2)
    assert tokenizer.decode(tokenizer.encode("the tide")) == "the tide"
    extended = sv.extend(tokenizer, ["bladderwrack"])
    assert len(extended.encode("bladderwrack")) == 1 < len(tokenizer.encode("bladderwrack"))
    extended.save(path + "_saved")
    assert sv.Tokenizer.load(path + "_saved") == pickle.loads(pickle.dumps(extended)) == extended != tokenizer
print(sorted({"tensorflow", "seqio", "gin"} & sys.modules.keys()))
"""


def test_a_tokenizer_is_read_run_extended_and_saved_without_tensorflow(tmp_path):
    paths = tiny.sentencepiece_model(tmp_path), tiny.tokenizer_json(tmp_path)
    result = subprocess.run([sys.executable, "-c", _WITHOUT_TENSORFLOW, *paths], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
