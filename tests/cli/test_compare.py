import html.parser
import json

import pytest

from tests import references, samples, texts
from tests.editing import tiny

DOCUMENTS = ["slow green wave", "if ok:\n\tgo()", "海藻 <|endoftext|>"]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_figures_are_the_source_libraries(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "data.jsonl", DOCUMENTS)
    paths = (samples.path("t5_model"), samples.path("mistral"), samples.path("qwen"), f"{samples.path('qwen')}:qwen2")
    status, output, _ = cli("compare", *paths, "--data", data, "--encoding=qwen2", "--engine=python", "--json")
    report, size = json.loads(output), len("".join(DOCUMENTS).encode())
    assert (status, report["documents"], report["bytes"]) == (0, 3, size)
    for name, result in zip(("t5_model", "mistral", "qwen", "qwen"), report["vocabularies"], strict=True):
        rows = references.reference(name).encode(DOCUMENTS)
        assert result["bytes_per_token"] == size / sum(map(len, rows))
        assert result["unknown_tokens"] == (sum(row.count(2) for row in rows) if name == "t5_model" else 0)
        assert result["lossy_documents"] == (2 if name == "t5_model" else 0)


def test_the_page_stands_alone_and_text_stays_text(cli, tmp_path):
    markup = '<script>alert("x")</script><img src=x> {{ 7*7 }} &amp;'
    source = tiny.byte_level(tmp_path / "<b onclick=x>")
    data = texts.write_jsonl(tmp_path / "data.jsonl", [markup + "\u202e"])
    arguments = ("compare", source, samples.path("mistral"), "--data", data, "--html", tmp_path / "page.html")
    status, output, _ = cli(*arguments)
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert (status, "bytes per token" in output) == (0, True)
    assert page.tags.isdisjoint({"script", "img", "b", "link"})
    assert page.attributes.isdisjoint({"src", "href", "onclick"})
    assert page.text.count(markup + r"\u202e") == 2
    assert "<b onclick=x>" in page.text
    assert [cli(*arguments, *flags)[0] for flags in ((), ("--overwrite",))] == [1, 0]


def test_documents_without_text(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "data.jsonl", [" "])
    status, output, _ = cli(
        "compare", samples.path("t5_model"), "--data", data, "--html", tmp_path / "p.html", "--json"
    )
    assert (status, json.loads(output)["vocabularies"][0]["bytes_per_token"]) == (0, None)
