"""An edit of a user's code shows in its facts, however the code is written, and nothing else does."""

import importlib
import sys

import pytest

import seqio_vocabs as sv
from seqio_vocabs.identity.describing import describe
from tests.data.helpers import demo, forget_registrations

HEAD = "import dataclasses, functools, jinja2, logging, re, string, types\nimport seqio_vocabs as sv\n"
STEPS = {
    "a global": "P = 'WORD'\ndef step(r): return P",
    "a helper's method": "class F:\n  def f(self): return 'WORD'\nH = F()\ndef step(r): return H.f()",
    "a class's global": "P = 'WORD'\nclass K:\n  @staticmethod\n  def f(): return P\ndef step(r): return K.f()",
    "a dataclass": "@dataclasses.dataclass\nclass C:\n  p: str = 'WORD'\nH = C()\ndef step(r): return H.p",
    "a template": "T = string.Template('WORD $a')\ndef step(r): return T.substitute(r)",
    "Jinja": "T = jinja2.Template('WORD {{ a }}')\ndef step(r): return T.render(r)",
    "a long pattern": "T = re.compile('a' * 300 + 'WORD')\ndef step(r): return T.sub('', r)",
    "a namespace": "T = types.SimpleNamespace(stop={'a', 'WORD'})\ndef step(r): return r in T.stop",
    "a package": "import my_package.prompts\ndef step(r): return my_package.prompts.PROMPT",
    "an import inside": "def step(r):\n  from my_package.prompts import PROMPT\n  return PROMPT",
    "a decorator": "def d(f):\n  @functools.wraps(f)\n  def w(r): return 'WORD'\n  return w\n@d\ndef step(r): return r",
    "a fingerprint": "import time\nNOW = time.time()\ndef step(r): return NOW\nstep.fingerprint = 'WORD'",
}
OBJECTIVES = {
    "super": "class A(sv.LM):\n  def encode(s, r, t): return 'WORD'\n"
    "class B(A):\n  def encode(s, r, t): return super().encode(r, t)",
    "a hook": "class B(sv.TextToText):\n  def list_in(s, template): return None and 'WORD'",
    "shape's helper": "class B(sv.LM):\n  def cut(s): return 'WORD'\n  def shape(s, *_): return s.cut()",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = (tmp_path / str(number) for number in range(9))

    def forget():
        for name in "mine", "my_package", "my_package.prompts":
            sys.modules.pop(name, None)

    def load(text, word):
        (folder := next(folders)).joinpath("my_package").mkdir(parents=True)
        (folder / "my_package" / "__init__.py").touch()
        (folder / "my_package" / "prompts.py").write_text(f"PROMPT = {word!r}")
        (folder / "mine.py").write_text(HEAD + text.replace("WORD", word))
        monkeypatch.syspath_prepend(folder)
        forget()
        return importlib.import_module("mine")

    yield load
    forget()


@pytest.mark.parametrize("text", STEPS.values(), ids=STEPS)
def test_a_step(load, text):
    old, same, new = (describe({"step": load(text, word).step}).facts for word in ("old", "old", "new"))
    assert old == same != new


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective(load, name):
    def identity(word):
        forget_registrations()
        found = sv.add_task("t", {"train": "a.jsonl"}, demo(), load(OBJECTIVES[name], word).B()).recipe.identity()
        return found.tokens.facts, found.examples.facts

    old, same, new = map(identity, ("old", "old", "new"))
    assert old == same != new and (old[0] == new[0]) == (name == "shape's helper")
