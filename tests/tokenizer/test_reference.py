"""Every public name is documented, and the examples in the docstrings run. `make lint` holds docs/api.md current."""

import doctest
import inspect
import pydoc
import re
import sys

import pytest

import seqio_vocabs as sv
from docs import write_api
from seqio_vocabs import tasks
from tests.helpers import build_caches, forget_registrations


def _public():
    """Yields every public function, class, method and property, with its title."""
    named = {name: getattr(sv, name) for name in [*sv.__all__, "testing"]}
    seen = set()
    for name, value in named.items():
        yield name, value
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        for owner in value.__mro__ if inspect.isclass(value) else ():
            if owner.__module__.startswith("seqio_vocabs.") and owner not in seen:
                seen.add(owner)
                yield from _members(owner)


def _members(owner):
    fields = getattr(owner, "__dataclass_fields__", {})
    for name, member in vars(owner).items():
        if not name.startswith("_") and name not in fields and hasattr(member, "__get__"):
            yield f"{owner.__name__}.{name}", getattr(owner, name)


def _docstring(title, value):
    """Its own or, for a method or a property, the one that it inherits from another class of this package."""
    if value.__doc__ or inspect.isclass(value):
        return inspect.cleandoc(value.__doc__ or "")
    function = inspect.unwrap(getattr(value, "fget", value))
    owner_name, _, name = title.partition(".")
    owner = getattr(sys.modules[function.__module__], owner_name, object)
    ours = (base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("seqio_vocabs."))
    return next((inspect.cleandoc(x.__doc__) for base in ours if (x := vars(base).get(name)) and x.__doc__), "")


def _parameters(title, value):
    """The names that its docstring has to explain."""
    if title in write_api.NOT_CONSTRUCTED or not callable(value):
        return []
    if inspect.isclass(value) and issubclass(value, sv.Error) and value is not sv.Error:
        return []
    # SeqIO's classes have a `__new__` that takes anything.
    constructor = value.__init__ if inspect.isclass(value) else value
    names = [] if constructor is object.__init__ else inspect.signature(constructor).parameters
    return [name for name in names if name not in ("self", "_")]


def _listed_arguments(docstring):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


PUBLIC = dict(_public())
DOCSTRINGS = {title: _docstring(title, value) for title, value in PUBLIC.items()}


def test_every_public_name_has_a_docstring():
    # A dataclass without one gets its signature as its docstring.
    assert [title for title, text in DOCSTRINGS.items() if not text or text.startswith(f"{title}(")] == []


def test_every_parameter_is_documented():
    missing = [
        f"{title}({name})"
        for title, text in DOCSTRINGS.items()
        for name in _parameters(title, PUBLIC[title])
        if name not in _listed_arguments(text) and not re.search(rf"`\**{name}[`=]", text)
    ]
    assert missing == []


def test_every_documented_parameter_exists():
    listed = ((title, name) for title, text in DOCSTRINGS.items() for name in _listed_arguments(text))
    assert [(title, name) for title, name in listed if name not in _parameters(title, PUBLIC[title])] == []


@pytest.mark.parametrize("title", ["load", "open_dataset", "Chat", "LMFeatureConverter", "DeterministicDataset"])
def test_help_sees_through_gins_wrappers(title):
    shown = pydoc.render_doc(PUBLIC[title], renderer=pydoc.plaintext)
    assert DOCSTRINGS[title].splitlines()[0] in shown
    assert re.search(rf"{title}\(.*\b{_parameters(title, PUBLIC[title])[-1]}\b", shown)


def test_the_page_has_a_heading_for_every_public_name():
    headings = re.findall(r"^#+ `(.*)`$", write_api.PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert {*sv.__all__, "RowSource.batch", "preprocessors.tokenize", "testing.check_vocabulary"} <= set(headings)


def test_every_name_on_the_page_can_be_reached():
    headings = re.findall(r"^#+ `(.*)`$", write_api.PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert {"Origin", "Tokenizer.decode_batch"} <= set(headings)
    for title in headings:
        owner, _, member = title.partition(".")
        value = getattr(sv, owner)
        assert not member or hasattr(value, member) or member in value.__annotations__, title


def test_the_check_fails_on_a_page_that_is_out_of_date(tmp_path, monkeypatch):
    monkeypatch.setattr(write_api, "PAGE", tmp_path / "api.md")
    monkeypatch.setattr(write_api, "render", lambda: "new")
    monkeypatch.setattr(sys, "argv", ["write_api.py", "--check"])
    write_api.PAGE.write_text("old")
    with pytest.raises(SystemExit, match="make api"):
        write_api.main()
    assert write_api.PAGE.read_text() == "old"


@pytest.fixture(scope="module")
def demo_cache(tmp_path_factory):
    """The cache that the page's introduction builds."""
    root = tmp_path_factory.mktemp("cache")
    build_caches(root, f"--vocab={tasks.DEMO_TOKENIZER}", f"--data={tasks.DEMO_TEXT}", "--name=web")
    forget_registrations()
    return root


def _examples():
    for title, value in PUBLIC.items():
        if ">>>" in (value.__doc__ or ""):
            is_slow = any(word in DOCSTRINGS[title] for word in ('"cache', "get_dataset(", "check_vocabulary("))
            yield pytest.param(title, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.filterwarnings("ignore:.*transformers")
@pytest.mark.parametrize("title", list(_examples()))
def test_example_runs(title, request, tmp_path, monkeypatch):
    if '"cache' in DOCSTRINGS[title]:
        (tmp_path / "cache").symlink_to(request.getfixturevalue("demo_cache"))
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[title], {"sv": sv, "__name__": __name__}, title, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted and not result.failed, "".join(report)
