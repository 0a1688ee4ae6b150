"""What the config files beside a tokenizer add to it: roles, tokens, the chat template and the embedding's size."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import AddedToken, Roles, Spec
from seqio_vocabs.formats.files import TokenizerFiles
from seqio_vocabs.formats.huggingface import check_ids, read_added_token

# As special tokens are spelled, but not a byte of byte fallback.
_BRACKETED = re.compile(r"<(?!0x..>).+>|\[.+\]")


def apply(spec: Spec, files: TokenizerFiles) -> Spec:
    model_config, tokenizer_config = files.json("config.json"), files.json("tokenizer_config.json")
    rows = model_config.get("vocab_size") or (model_config.get("text_config") or {}).get("vocab_size")
    spec = dataclasses.replace(
        spec,
        embedding_size=rows if isinstance(rows, int) else spec.embedding_size,
        chat_template=_chat_template(files, tokenizer_config),
    )
    # The other formats carry their own roles, and a config's ids may be those of a tokenizer.json beside them.
    if spec.library != "tokenizers":
        return spec
    spec = spec.with_added(_missing_tokens(spec, files, tokenizer_config))
    named = _named_tokens(files, tokenizer_config)
    roles = Roles(*(_role_id(spec, role, named, model_config, files) for role in Roles._fields))
    listed = named.get("additional_special_tokens") or named.get("extra_special_tokens") or []
    names = [named.get(f"{role}_token") for role in ("cls", "sep", "mask")] + list(listed)
    special = [spec.ids.get(_spelling(name)) for name in names if name] + [roles.pad, roles.bos, roles.eos]
    added = {token.id: token for token in spec.added}
    spec = spec.with_added(
        dataclasses.replace(added[id], special=True) if id in added else AddedToken(id, str(spec.tokens[id]))
        for id in special
        if id is not None
    )
    return dataclasses.replace(spec, roles=roles)


def _named_tokens(files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    configs = [files.json("special_tokens_map.json"), tokenizer_config]
    # As in transformers: before it wrote added_tokens_decoder, only the map showed a role that had been changed.
    if "added_tokens_decoder" not in tokenizer_config:
        configs.reverse()
    return {name: value for config in configs for name, value in config.items() if value is not None}


def _spelling(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _role_id(
    spec: Spec, role: str, named: dict[str, Any], model_config: dict[str, Any], files: TokenizerFiles
) -> int | None:
    if token := named.get(f"{role}_token"):
        if _spelling(token) not in spec.ids:
            raise VocabularyError(
                f"The config beside {files.path} names {_spelling(token)!r} as {role}_token, but the tokenizer has no "
                "such token.",
                "Put the tokenizer in a folder with its own config files.",
            )
        return spec.ids[_spelling(token)]
    id = model_config.get(f"{role}_token_id")
    # Chat models list every token that stops generation, the end of text first.
    id = id[0] if isinstance(id, list) and id else id
    if isinstance(id, int) and _can_have_role(spec, id):
        return id
    return getattr(spec.roles, role)


def _can_have_role(spec: Spec, id: int) -> bool:
    """A model's config often keeps its class's default, such as pad_token_id 0, which in GPT-2's tokenizer is `!`."""
    if any(token.id == id for token in spec.added):
        return True
    return 0 <= id < len(spec.tokens) and bool(_BRACKETED.fullmatch(spec.tokens[id] or ""))


def _missing_tokens(spec: Spec, files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> Iterator[AddedToken]:
    listed = {
        id: AddedToken(id, token, False, normalized=True) for token, id in files.json("added_tokens.json").items()
    }
    for id, entry in (tokenizer_config.get("added_tokens_decoder") or {}).items():
        listed[int(id)] = read_added_token(int(id), entry)
    check_ids(listed, files.path)
    present = {token.content for token in spec.added}
    for id, token in listed.items():
        if token.content in present:
            continue
        taken_by = spec.tokens[id] if id < len(spec.tokens) else None
        if taken_by not in (None, token.content) or spec.ids.get(token.content, id) != id:
            raise VocabularyError(
                f"The config beside {files.path} gives id {id} to {token.content!r}, which the tokenizer doesn't.",
                "Put the tokenizer in a folder with its own config files.",
            )
        yield token


def _chat_template(files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> str | None:
    if "chat_template.jinja" in files.contents:
        return files.contents["chat_template.jinja"].decode("utf-8-sig")
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
