"""An edit of a user's code shows in its description, however the code is written, and nothing else does."""

import dataclasses
import importlib
import sys

import pytest

import seqio_vocabs as sv
from seqio_vocabs.core.identity.describing import describe
from tests.helpers import demo, forget_registrations, run_python

HEAD = "import dataclasses, functools, jinja2, logging, re, regex, string, textwrap, types\nimport seqio_vocabs as sv\n"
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
    "a pattern's method": "F = re.compile('WORD').sub\ndef step(r): return F('', r)",
    "a string's method": "F = 'WORD: {}'.format\ndef step(r): return F(r)",
    "a table's method": "F = {'a': 'WORD'}.get\ndef step(r): return F(r)",
    "a method as the step": "step = 'WORD: {text}'.format_map",
    "regex": "T = regex.compile('WORD')\ndef step(r): return T.sub('', r)",
    "a wrapper": "T = textwrap.TextWrapper(initial_indent='WORD')\ndef step(r): return T.fill(r)",
    "a default factory": "@dataclasses.dataclass\nclass C:\n  p: list = dataclasses.field(default_factory=lambda: "
    "['WORD'])\ndef step(r): return C().p",
    "a helper 12 calls deep": "def f0(): return 'WORD'\n"
    + "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(12))
    + "def step(r): return f12()",
    "a fingerprint": "import time\nNOW = time.time()\ndef step(r): return NOW\nstep.fingerprint = 'WORD'",
}
OBJECTIVES = {
    "super": "class A(sv.LM):\n  def encode(s, r, t): return 'WORD'\n"
    "class B(A):\n  def encode(s, r, t): return super().encode(r, t)",
    "a hook": "class B(sv.TextToText):\n  def _list_in(s, template): return None and 'WORD'",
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
    old, same, new = (describe({"step": load(text, word).step}).settings for word in ("old", "old", "new"))
    assert old == same != new


def test_a_reordered_dict(load):
    text = "T = {WORD}\ndef step(r): return list(T)"
    old, new = (describe({"step": load(text, items).step}) for items in ("'a': 1, 'b': 2", "'b': 2, 'a': 1"))
    assert old != new


def test_docstrings_and_comments_dont_count(load):
    text = "class K:\n  'WORD'\n  def f(self): return 1  # WORD\ndef step(r):\n  '''WORD'''\n  return K().f()"
    assert describe({"step": load(text, "old").step}) == describe({"step": load(text, "new").step})


def test_an_unchanged_step_is_the_same_in_another_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from os import environ\n"
        "TABLE = {word: len(word) for word in {f'word {n}' for n in range(30)}}\n"
        "def step(r): return TABLE.get(environ.get('HOME'))\n"
    )
    code = "import mine; from seqio_vocabs.core.identity.describing import describe; "
    code += "print(describe({'s': mine.step}).settings)"
    assert len({run_python("-c", code, cwd=tmp_path, env={"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


def test_what_python_3_13_adds_to_a_dataclass_doesnt_count(load):
    text = "@dataclasses.dataclass\nclass C:\n  p: str = 'a'\n  def __call__(self, r): return self.p\nstep = C()"
    before = describe({"step": (module := load(text, "")).step})
    module.C.__replace__, module.C.__static_attributes__, module.C.__firstlineno__ = dataclasses.replace, (), 3
    assert describe({"step": module.step}) == before


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective(load, name):
    def identity(word):
        forget_registrations()
        found = sv.add_task("t", {"train": "a.jsonl"}, demo(), load(OBJECTIVES[name], word).B()).recipe.identity()
        return found.tokens.settings, found.examples.settings

    old, same, new = map(identity, ("old", "old", "new"))
    assert old == same != new and (old[0] == new[0]) == (name == "shape's helper")
