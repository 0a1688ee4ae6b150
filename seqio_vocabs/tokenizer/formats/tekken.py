"""Reads Mistral's tekken.json: tiktoken ranks, placed after a block of special tokens."""

import base64
import dataclasses

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import Spec
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.huggingface import check_ids
from seqio_vocabs.tokenizer.formats.tiktoken import Encoding, from_ranks

# Files up to v7 don't list their special tokens.
_IMPLIED_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def read(files: TokenizerFiles) -> Spec:
    document = files.json(files.name)
    config = document["config"]
    offset, size = config["default_num_special_tokens"], config["default_vocab_size"]
    check_ids((offset, size), files.path)
    if document.get("special_tokens"):
        names = {entry["rank"]: entry["token_str"] for entry in document["special_tokens"]}
    elif int(config["version"].removeprefix("v")) <= 7:
        names = dict(enumerate(_IMPLIED_TOKENS.split()))
    else:
        raise VocabularyError(f"{files.path} lacks its special_tokens.", "Download it again.")
    special = {names.get(id, f"<SPECIAL_{id}>"): id for id in range(offset)}
    entries = document["vocab"][: size - offset]
    ranks = {base64.b64decode(entry["token_bytes"], validate=True): entry["rank"] + offset for entry in entries}
    if sorted(ranks.values()) != list(range(offset, size)):
        raise VocabularyError(f"{files.path} is damaged: its ranks don't fill {size:,} ids.", "Download it again.")
    encoding = Encoding(config["pattern"], tuple(special.items()), bos="<s>", eos="</s>", pad="<pad>")
    spec = from_ranks(ranks, encoding, files.path)
    return dataclasses.replace(spec, roles=spec.roles._replace(unk=special.get("<unk>")))
