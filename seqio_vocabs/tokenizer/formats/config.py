"""What the config files beside a tokenizer add to it: roles, tokens, the chat template and the embedding's size."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.spec import AddedToken, ConfigConflict, Roles, Spec
from seqio_vocabs.tokenizer.formats import saved
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.huggingface import check_ids, read_added_token
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, TrainerSpec, escape, model_of, with_pieces

# As special tokens are spelled, but not a byte of byte fallback.
_BRACKETED = re.compile(r"<(?!0x..>).+>|\[.+\]")
_SENTINEL = re.compile(r"<extra_id_\d+>")
_TEMPLATE_FILE = re.compile(r"additional_chat_templates/(.+)\.jinja")
_MODEL_ALONE = "copy the .model file to a folder of its own"


def apply(spec: Spec, files: TokenizerFiles, has_users_tokens: bool = False) -> Spec:
    model_config, tokenizer_config = files.json("config.json"), files.json("tokenizer_config.json")
    rows = model_config.get("vocab_size") or (model_config.get("text_config") or {}).get("vocab_size")
    named, templates = _named_tokens(files, tokenizer_config), _chat_templates(files, tokenizer_config)
    # Where its config is silent, Qwen's tokenizer has no BOS, though the model's config gives an id for one.
    is_qwens = str(tokenizer_config.get("tokenizer_class")).startswith("Qwen")
    spec = dataclasses.replace(
        spec,
        embedding_size=rows if isinstance(rows, int) else spec.embedding_size,
        chat_template=templates.pop("default", None),
        named_templates=templates,
        named_tokens=_template_variables(named),
        adds_bos=adds_bos if isinstance(adds_bos := tokenizer_config.get("add_bos_token"), bool) else None,
        names_bos="bos_token" in named or not ("bos_token" in tokenizer_config or is_qwens),
        decoder_start=_decoder_start(spec, model_config),
    )
    if spec.library == "sentencepiece" and model_of(spec).proto.normalizer_spec.add_dummy_prefix:
        spec = dataclasses.replace(spec, prefix_after_markers=bool(tokenizer_config.get("legacy")))
        if tokenizer_config.get("add_prefix_space") is False:
            spec = _in_conflict(spec, "turns add_prefix_space off, and the model has a dummy prefix of its own")
    if spec.library == "sentencepiece" and not saved.is_saved(files):
        return _apply_to_model(spec, files, named, tokenizer_config, model_config)
    if spec.library == "tiktoken" and not saved.is_saved(files):
        return _apply_to_ranks(spec, files, named, tokenizer_config, model_config, has_users_tokens)
    # A saved folder carries its own tokens and roles.
    if spec.library != "tokenizers":
        return spec
    spec = spec.with_added(_missing_tokens(spec, files, tokenizer_config))
    roles = Roles(*(_role_id(spec, role, named, model_config, files) for role in Roles._fields))
    return _with_special(dataclasses.replace(spec, roles=roles), _special_ids(spec, named, roles))


def _decoder_start(spec: Spec, model_config: dict[str, Any]) -> str | None:
    id = model_config.get("decoder_start_token_id")
    return spec.tokens[id] if isinstance(id, int) and 0 <= id < len(spec.tokens) else None


def _special_ids(spec: Spec, named: dict[str, Any], roles: Roles) -> set[int]:
    listed = named.get("additional_special_tokens") or named.get("extra_special_tokens") or []
    names = [named.get(f"{role}_token") for role in ("cls", "sep", "mask")] + list(listed)
    ids = [spec.ids.get(_spelling(name)) for name in names if name] + [roles.pad, roles.bos, roles.eos]
    return {id for id in ids if id is not None}


def _with_special(spec: Spec, ids: set[int]) -> Spec:
    added = {token.id: token for token in spec.added}
    return spec.with_added(
        dataclasses.replace(added[id], special=True) if id in added else AddedToken(id, str(spec.tokens[id]))
        for id in ids
    )


def _apply_to_model(
    spec: Spec, files: TokenizerFiles, named: dict[str, Any], config: dict[str, Any], model_config: dict[str, Any]
) -> Spec:
    """Gives a SentencePiece model the config's tokens and roles. The pieces that it has stay as they are."""
    listed = _listed_tokens(files, config).values()
    if moved := [token for token in listed if spec.find(token.content) not in (None, token.id)]:
        # As XLM-R's, whose ids are those of its tokenizer.json.
        return _numbered_otherwise(spec, moved[0])
    new = [token for token in listed if token.content and spec.find(token.content) is None]
    # T5's configs list its sentinels. As with SeqIO's class, `extra_ids` adds those.
    if all(_SENTINEL.fullmatch(token.content) for token in new):
        new = []
    grown = _with_tokens(spec, new, config, files) if new else spec

    roles, new_ids = spec.roles, {token.id for token in new}
    for role in "pad", "bos", "eos":
        if not (token := named.get(f"{role}_token")):
            id = _configured_id(model_config, role)
            roles = roles._replace(**{role: id}) if id in new_ids else roles
        elif (id := grown.find(_spelling(token))) is not None:
            roles = roles._replace(**{role: id})
        else:
            grown = _in_conflict(grown, f"names {_spelling(token)!r} as {role}_token, and gives it no id")
    special = (_special_ids(grown, named, roles) & new_ids) | (set(roles) - set(spec.roles))
    return _with_special(dataclasses.replace(grown, roles=roles), {id for id in special if id is not None})


def _apply_to_ranks(
    spec: Spec,
    files: TokenizerFiles,
    named: dict[str, Any],
    config: dict[str, Any],
    model_config: dict[str, Any],
    has_users_tokens: bool,
) -> Spec:
    """Gives a rank file or tekken.json the config's tokens and roles. tiktoken has no added tokens but special ones."""
    added = {token.id: token for token in spec.added}
    listed = _listed_tokens(files, config).values()
    new = [token for token in listed if token.content and spec.find(token.content) != token.id]
    # An encoding's reserved token may get another name, but no rank may, and no token that the user named.
    taken = {*spec.model.vocab.values(), *(added if has_users_tokens else ())}
    renamed = {token.id for token in new}
    if moved := [t for t in new if t.id in taken or spec.find(t.content) not in (None, *renamed - taken)]:
        return _numbered_otherwise(spec, moved[0])
    if stripping := [token for token in new if token.lstrip or token.rstrip or token.single_word]:
        raise UnsupportedError(
            f"The config beside {files.path} adds {stripping[0].content!r} with lstrip, rstrip or single_word, which "
            "tiktoken lacks.",
            f"Load the model's tokenizer.json, or copy {files.name} to a folder of its own.",
        )
    is_normalized = bool(spec.normalizers)
    grown = (
        spec.with_added(AddedToken(token.id, token.content, normalized=is_normalized) for token in new) if new else spec
    )
    special, roles = {token.content: token.id for token in grown.added}, spec.roles
    for role in Roles._fields:
        if not (token := named.get(f"{role}_token")):
            id = _configured_id(model_config, role)
            roles = roles._replace(**{role: id}) if id in renamed else roles
        elif _spelling(token) in special:
            roles = roles._replace(**{role: special[_spelling(token)]})
        else:
            grown = _in_conflict(grown, f"names {_spelling(token)!r} as {role}_token, and gives it no id")
    return dataclasses.replace(grown, roles=roles)


def _in_conflict(spec: Spec, cause: str) -> Spec:
    return dataclasses.replace(spec, conflict=ConfigConflict(cause))


def _numbered_otherwise(spec: Spec, token: AddedToken) -> Spec:
    """The config's ids are those of another file, so its tokens and roles aren't used."""
    conflict = ConfigConflict(f"gives {token.content!r} another id than that file does", is_of_other_file=True)
    return dataclasses.replace(spec, conflict=conflict, decoder_start=None)


def check_conflict(spec: Spec, files: TokenizerFiles) -> None:
    """Refuses a tokenizer whose ids aren't those of its config. A pickle or a cache's copy is opened without this."""
    if spec.conflict is None:
        return
    cause = f"The config beside {files.path} {spec.conflict.cause}, so transformers would give other ids."
    if spec.conflict.is_of_other_file and files.is_named_itself:
        warnings.warn(f"{cause} These are the ids of {files.name} alone.", stacklevel=1)
        return
    alone = "name that file itself" if spec.conflict.is_of_other_file else "take that setting out of the config"
    raise UnsupportedError(cause, f"Load the model's tokenizer.json. For the ids of {files.name} alone, {alone}.")


def _with_tokens(spec: Spec, tokens: list[AddedToken], config: dict[str, Any], files: TokenizerFiles) -> Spec:
    proto, hint = model_of(spec).proto, f"Load the model's tokenizer.json, or {_MODEL_ALONE}."
    for token in tokens:
        if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if getattr(token, flag)]:
            raise UnsupportedError(
                f"The config beside {files.path} adds {token.content!r} with {flags[0]}, which SentencePiece lacks.",
                hint,
            )
        # A reserved piece such as `<unused0>` may get another name, but no piece that text needs.
        if token.id < len(proto.pieces) and proto.pieces[token.id].type in (Piece.NORMAL, Piece.UNKNOWN, Piece.BYTE):
            raise VocabularyError(
                f"The config beside {files.path} gives id {token.id} to {token.content!r}, which the model gives to "
                f"{spec.tokens[token.id]!r}.",
                hint,
            )
    scheme: Any = "always" if config.get("legacy") or proto.trainer_spec.model_type != TrainerSpec.BPE else "first"
    scheme = scheme if proto.normalizer_spec.add_dummy_prefix else None
    return with_pieces(spec, {token.id: escape(token.content) for token in tokens}).with_added(
        AddedToken(token.id, token.content, token.special, prepend_scheme=scheme) for token in tokens
    )


def _named_tokens(files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    configs = [files.json("special_tokens_map.json"), tokenizer_config]
    # As in transformers: before it wrote added_tokens_decoder, only the map showed a role that had been changed.
    if "added_tokens_decoder" not in tokenizer_config:
        configs.reverse()
    return {name: value for config in configs for name, value in config.items() if value is not None}


def _spelling(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _template_variables(named: dict[str, Any]) -> dict[str, str]:
    """The tokens that a chat template knows by name, such as `boi_token`, but for those that have a role."""
    tokens = {name: token for name, token in named.items() if name.endswith("_token")}
    for group in "model_specific_special_tokens", "extra_special_tokens":
        tokens |= named[group] if isinstance(named.get(group), dict) else {}
    roles = [f"{role}_token" for role in Roles._fields]
    # `add_bos_token` and its like are switches.
    spelled = {name: _spelling(token) for name, token in tokens.items() if isinstance(token, str | dict)}
    return {name: token for name, token in spelled.items() if token and name not in roles}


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
    id = _configured_id(model_config, role)
    return id if id is not None and _can_have_role(spec, id) else getattr(spec.roles, role)


def _configured_id(model_config: dict[str, Any], role: str) -> int | None:
    id = model_config.get(f"{role}_token_id")
    # Chat models list every token that stops generation, the end of text first.
    id = id[0] if isinstance(id, list) and id else id
    return id if isinstance(id, int) else None


def _can_have_role(spec: Spec, id: int) -> bool:
    """A model's config often keeps its class's default, such as pad_token_id 0, which in GPT-2's tokenizer is `!`."""
    if any(token.id == id for token in spec.added):
        return True
    return 0 <= id < len(spec.tokens) and bool(_BRACKETED.fullmatch(spec.tokens[id] or ""))


def _listed_tokens(files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> dict[int, AddedToken]:
    listed = {
        id: AddedToken(id, token, False, normalized=True) for token, id in files.json("added_tokens.json").items()
    }
    for id, entry in (tokenizer_config.get("added_tokens_decoder") or {}).items():
        listed[int(id)] = read_added_token(int(id), entry)
    check_ids(listed, files.path)
    return listed


def _missing_tokens(spec: Spec, files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> Iterator[AddedToken]:
    present = {token.content for token in spec.added}
    for id, token in _listed_tokens(files, tokenizer_config).items():
        if token.content in present:
            continue
        taken_by = spec.tokens[id] if id < len(spec.tokens) else None
        if taken_by not in (None, token.content) or spec.ids.get(token.content, id) != id:
            raise VocabularyError(
                f"The config beside {files.path} gives id {id} to {token.content!r}, which the tokenizer doesn't.",
                "Put the tokenizer in a folder with its own config files.",
            )
        yield token


def _chat_templates(files: TokenizerFiles, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """By name. As in transformers, any template in a file of its own hides all those in the config."""
    names = {found[1]: found[0] for found in map(_TEMPLATE_FILE.fullmatch, sorted(files.contents)) if found}
    if "chat_template.jinja" in files.contents:
        names.setdefault("default", "chat_template.jinja")
    if names:
        return {name: files.contents[file].decode("utf-8-sig") for name, file in names.items()}
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return dict(template) if isinstance(template, dict) else {"default": template} if template else {}
