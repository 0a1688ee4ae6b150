"""Writes a vocabulary as the files that the ecosystem reads."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.spec import SentencePiece, Spec
from seqio_vocabs.tokenizer.engines.library import LibraryTokenizer
from seqio_vocabs.tokenizer.formats import huggingface_writer, saved, sentencepiece_as_json
from seqio_vocabs.tokenizer.formats.files import CONFIG_FILES, LAYOUT_FILE
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, TrainerSpec, model_of

# Left in a folder from another tokenizer, any of these would change what is loaded.
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "tokenizer.vocab", *CONFIG_FILES} - {"config.json"}
OVERWRITE_HINT = "Name another folder, or pass overwrite=True (--overwrite)."
_PROBES = (
    "Kelp forests shelter otters, 12 kinds of crab and more.",
    "  def tide(level):\n\t\treturn level  \n\n",
    "Ebbe und Flut: naïve Ёж, 潮汐, المد, 🦀",
)


def render(spec: Spec) -> tuple[str, dict[str, bytes]]:
    """The name of the file that `load` reads, and the contents of all."""
    if spec.library == "python":
        raise UnsupportedError("A Python object has no tokenizer files to save.", "Pickle the vocabulary instead.")
    main_file, contents, as_json = "tokenizer.json", {}, spec
    if isinstance(spec.model, SentencePiece):
        main_file = "tokenizer.model"
        pieces = spec.model.proto.pieces
        contents[main_file] = spec.model.proto.SerializeToString()
        contents["tokenizer.vocab"] = "".join(f"{piece.piece}\t{piece.score:g}\n" for piece in pieces).encode()
        if not _json_obstacle(spec):
            as_json = sentencepiece_as_json.convert(spec)
    if as_json.library != "sentencepiece":
        contents["tokenizer.json"] = json.dumps(huggingface_writer.write(as_json), ensure_ascii=False).encode()
    contents["tokenizer_config.json"] = _config(as_json)
    contents[LAYOUT_FILE] = saved.describe(spec, main_file, contents)
    return main_file, contents


def check_folder(folder: str | os.PathLike[str], overwrite: bool) -> set[str]:
    """Refuses a folder that `save` may not write to. Returns the tokenizer files that are in it."""
    folder = storage.absolute(folder)
    if not storage.exists(folder):
        return set()
    if not storage.is_folder(folder):
        raise VocabularyError(f"{folder} is a file.", "Name a folder to save in.")
    present = _TOKENIZER_FILES.intersection(storage.list_names(folder))
    if present and not overwrite:
        raise VocabularyError(f"{folder} already holds {', '.join(sorted(present))}.", OVERWRITE_HINT)
    return present


@contextlib.contextmanager
def publishing(folder: str) -> Iterator[str]:
    """Gives a hidden folder to write in, whose files move to `folder` if all goes well.

    On a disk, a new folder appears in one step. One that exists is kept, since it may be a link, a mount or the working
    directory.
    """
    exists = storage.exists(folder)
    with storage.staged(os.path.join(folder, "new") if exists else folder) as staging:
        yield staging
        if not exists and storage.rename_folder(staging, folder):
            return
        # It holds the others' checksums, so with it first, `load` refuses a folder that was left half replaced.
        if storage.is_file(record := os.path.join(staging, LAYOUT_FILE)):
            storage.make_folder(folder)
            storage.rename(record, os.path.join(folder, LAYOUT_FILE))
        storage.move_folder(staging, folder)


def save(spec: Spec, encode: Callable[[str], list[int]], folder: str | os.PathLike[str], overwrite: bool) -> list[str]:
    folder = storage.absolute(folder)
    present = check_folder(folder, overwrite)
    _, contents = render(spec)
    differences = _differences(spec, encode, contents)
    with publishing(folder) as staging:
        for name, data in contents.items():
            storage.write_bytes(os.path.join(staging, name), data)
    for name in present - contents.keys():
        storage.remove(os.path.join(folder, name))
    for difference in differences:
        warnings.warn(f"{folder}: {difference}", stacklevel=4)
    return differences


def _config(spec: Spec) -> bytes:
    templates = {**({"default": spec.chat_template} if spec.chat_template else {}), **spec.named_templates}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    config = {
        # A model's own class would rebuild the tokenizer from its vocabulary. This one takes the file as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": spec.tokens[id] for role, id in spec.roles._asdict().items() if id is not None},
        **({} if spec.names_bos else {"bos_token": None}),
        "added_tokens_decoder": {
            entry.pop("id"): entry for entry in map(huggingface_writer.write_added_token, spec.added)
        },
        **({"legacy": True} if spec.prefix_after_markers else {}),
        **({"model_specific_special_tokens": dict(spec.named_tokens)} if spec.named_tokens else {}),
        **({"chat_template": listed if spec.named_templates else spec.chat_template} if templates else {}),
    }
    return json.dumps(config, ensure_ascii=False, indent=1).encode()


def _json_obstacle(spec: Spec) -> str | None:
    return sentencepiece_as_json.obstacle(model_of(spec).proto)


def _differences(spec: Spec, encode: Callable[[str], list[int]], contents: dict[str, bytes]) -> list[str]:
    if "tokenizer.json" not in contents:
        return [f"No tokenizer.json is written for transformers, since that format has {_json_obstacle(spec)}."]
    notes = []
    if isinstance(spec.model, SentencePiece):
        proto, parsed = spec.model.proto, {token.id for token in spec.added}
        kinds = (Piece.CONTROL, Piece.UNKNOWN)
        control = [piece.piece for id, piece in enumerate(proto.pieces) if piece.type in kinds and id not in parsed]
        notes.append(f"transformers finds {', '.join(control[:4])} in a text, which SentencePiece leaves as text.")
        if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
            notes.append(
                "tokenizer.json sums Unigram scores in float64, so ties, as in a run of '-', can be broken differently."
            )
        if proto.normalizer_spec.precompiled_charsmap:
            notes.append("tokenizer.json normalizes by grapheme, so some letters with combining marks get other ids.")
    elif (unk := spec.roles.unk) is not None and all(token.id != unk for token in spec.added):
        notes.append(f"transformers finds {spec.tokens[unk]} in a text, which this tokenizer leaves to its model.")
    if spec.library == "tiktoken":
        notes.append("transformers has other Unicode tables than tiktoken, so the newest characters can get other ids.")
    written = LibraryTokenizer(json.loads(contents["tokenizer.json"]))
    probes = [*_PROBES, *(f"a {token.content} b{token.content}c" for token in spec.added[:2] + spec.added[-2:])]
    for probe, ids in zip(probes, written.encode(probes), strict=True):
        if list(ids) != encode(probe):
            notes.append(f"tokenizer.json gives other ids for {probe!r}.")
    return notes
