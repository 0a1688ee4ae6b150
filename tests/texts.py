"""Texts to tokenize: our own sentences, and the manual and the source code that come with Python."""

import argparse
import functools
import inspect
import json
import pydoc_data.topics
import textwrap

LANGUAGES = {
    "Chinese": "退潮以后，孩子们在礁石之间找到了十二只螃蟹。海藻在浅水里慢慢摇动，“小心！”有人喊道。",
    "Japanese": "引き潮のあと、子どもたちは岩のあいだでカニを１２匹みつけた。ｺﾝﾌﾞが静かにゆれている。",
    "Russian": "После отлива дети нашли среди камней двенадцать крабов. Ёж не шевелился.",
    "Hindi": "भाटे के बाद बच्चों को चट्टानों के बीच १२ केकड़े मिले। समुद्री घास धीरे-धीरे हिल रही थी।",
    "Arabic": "بعد الجَزْر وجد الأطفال ١٢ سرطانًا بين الصخور، وكانت الطحالب تتمايل ببطء.",
    "emoji": "🦀🌊 👩‍👩‍👧‍👦 🇳🇴🏳️‍🌈 👍🏽 1️⃣ ☕︎",
}
AWKWARD = [
    "",
    " ",
    "kelp",
    "海藻",
    "Title\n\nBody\r\n\r\n  end",
    "if ok:\n\t\tgo()",
    "Ĵ and ६ and ▁ and Ġ",
    "they'LL've 1234567 i'm\x00\x7f\ufeff",
    "e\u0301 \u212b ﬁ ﷺ İ ß",
    "-" * 41 + " " * 33 + "x\u00a0\u3000y ",
]


@functools.cache
def english():
    """About 300 documents of 2 kB."""
    text = "\n".join(pydoc_data.topics.topics.values())
    return [text[start : start + 2000] for start in range(0, len(text), 2000)]


@functools.cache
def source_code():
    text = "".join(map(inspect.getsource, (argparse, json.decoder, textwrap)))
    return [text[start : start + 3000] for start in range(0, len(text), 3000)]


def mixed():
    return [*AWKWARD, *LANGUAGES.values(), *english()[::8], *source_code()[::4]]


def write_jsonl(path, records):
    """Writes records, or texts under "text", and returns the path as a string."""
    lines = [json.dumps({"text": record} if isinstance(record, str) else record) for record in records]
    path.write_text("".join(f"{line}\n" for line in lines))
    return str(path)
