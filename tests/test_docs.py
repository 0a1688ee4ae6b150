"""Runs the examples of the README and the docs, as a reader would, page by page."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests import samples, texts
from tests.conftest import forget_registrations

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(?:<!-- (not run|file: \S+) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _steps(page):
    for note, language, text in _BLOCK.findall(page.read_text()):
        if note.startswith("file"):
            yield "file", (note.removeprefix("file: "), text)
        elif not note and language == "python":
            yield "python", text
        elif not note and language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("command", line) for line in lines if line.startswith("seqio-vocabs"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(_steps(page))], ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    texts.write_jsonl(Path("data/train.jsonl"), texts.english()[20:])
    texts.write_jsonl(Path("data/validation.jsonl"), texts.english()[:20])
    Path("words.txt").write_text("潮汐\n珊瑚礁\n海藻\n")
    shutil.copy(samples.path("mistral"), "tokenizer.model")
    shutil.copy(samples.path("qwen"), "qwen.tiktoken")
    namespace = {}
    for kind, step in _steps(page):
        if kind == "file":
            Path(step[0]).write_text(step[1])
        elif kind == "python":
            exec(compile(step, page.name, "exec"), namespace)
        else:
            status, _, messages = cli(*shlex.split(step, comments=True)[1:])
            assert status == 0, f"{step}\n{messages}"
            # A command has a process to itself.
            forget_registrations()


def _prose(page):
    return _BLOCK.sub("", page.read_text())


def _anchors(page):
    """The anchors that GitHub gives a page's headings, and those that the page sets itself."""
    prose = _prose(page)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    named = re.findall(r'<a (?:id|name)="([^"]+)"', prose)
    return {*named, *(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in _anchors(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", _prose(page)) if not exists(link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in _prose(PAGES[0])] == []
