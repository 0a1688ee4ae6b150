"""Real T5X on a mix of Views."""

import json
import random
from pathlib import Path

from tests import texts
from tests.helpers import DEMO_MODEL, run_python
from tests.trainers import test_t5x
from tests.trainers.test_t5x_handwritten import RUN, SPY, assert_none_twice, got, run

pytestmark = test_t5x.pytestmark

VIEWS = """
include 'seqio_vocabs/configs/mixture.gin'
include 'seqio_vocabs/configs/t5x/deterministic.gin'
MIXTURE_NAME = 'mine'
TASKS = [(@good/seqio_vocabs.View(), 3), (@german/seqio_vocabs.View(), 1)]
good/seqio_vocabs.View:
  caches = 'cache/web'
  name = 'good'
  where = "score >= 3 and language != 'de'"
german/seqio_vocabs.View:
  caches = 'cache/web'
  name = 'german'
  where = "language = 'de'"
rest/seqio_vocabs.View:
  caches = 'cache/web'
  name = 'rest'
  where = "score < 3 and language != 'de'"
later/seqio_vocabs.Stage:
  step = 24
  rates = {'good': 1, @rest/seqio_vocabs.View(): 1}
seqio_vocabs.DeterministicDataset.stages = [@later/seqio_vocabs.Stage()]
"""


def test_a_mix_of_views_is_killed_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, words = random.Random(0), sorted({word for text in texts.english() for word in text.split() if word.isalpha()})
    fields = ({"score": rng.randrange(6), "language": rng.choice(["en", "de"])} for _ in range(3000))
    records = (x | {"inputs": " ".join(rng.choices(words, k=4)), "targets": "kelp"} for x in fields)
    Path("web.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = f"--vocab={DEMO_MODEL} --extra_ids=100 --data=web.jsonl --objective=text_to_text --columns=score,language"
    run_python("-m", "seqio_vocabs", "cache", *flags.split(), "--name=web", "--output_cache_dir=cache")
    include, tiny, *_ = test_t5x.MODELS["encoder_decoder"]
    files = [include, tiny, RUN.format(model=DEMO_MODEL).replace("import my_tasks\n", ""), VIEWS]
    for name, text in {"spy.py": SPY, **{f"{number}.gin": text for number, text in enumerate(files)}}.items():
        Path(name).write_text(text)
    arguments = ["-m", "t5x.train", *(f"--gin_file={number}.gin" for number in range(4)), "--gin.TRAIN_STEPS=40"]
    arguments.append(f"--gin.MODEL_DIR='{tmp_path}/run'")
    killed = run(arguments, "killed.log", KILL_AT="27")
    assert killed.returncode == -9, killed.stderr[-3000:]
    resumed = run(arguments, "resumed.log")
    assert resumed.returncode == 0, resumed.stderr[-3000:]
    assert got("killed.log", range(20, 27)) == got("resumed.log", range(27))
    assert_none_twice(got("killed.log", range(20)), got("resumed.log", range(40)))
    shown = run_python("-m", "seqio_vocabs", "preview", "--model_dir=run", "--step=30")
    assert "language='en'" in str(shown) and "language='de'" not in str(shown)
