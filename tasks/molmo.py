"""Conversations about an image, in Molmo's manner. Importing this registers the Task seqio_vocabs_demo_molmo.

A record has a PNG in base64 and a list of messages. Where a message says `<|image|>`, the example has a token for each
patch of the image, in whose place the model puts that patch's features. The PNG itself goes along as "image".
"""

import base64
import dataclasses
import struct
from pathlib import Path
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

import seqio_vocabs as sv

_DATA = Path(__file__).with_name("data")
DEMO_IMAGES = str(_DATA / "images.jsonl")
START, END, PATCH, COLUMN, IMAGE = IMAGE_TOKENS = "<im_start>", "<im_end>", "<im_patch>", "<im_col>", "<|image|>"
VOCABULARY = sv.SentencePieceVocabulary(
    str(_DATA / "tokenizer.model"), extra_ids=0, extra_tokens=IMAGE_TOKENS, sentinels_last=False, t5_start_tokens=True
)


def read_image(record: dict[str, Any]) -> dict[str, Any]:
    png = base64.b64decode(record["image"], validate=True)
    if not png.startswith(b"\x89PNG\r\n\x1a\n"):
        raise sv.BadRecordError('field "image" isn\'t a PNG.', "Convert it.")
    width, height = struct.unpack(">II", png[16:24])
    return record | {"image": png, "size": [height, width]}


@dataclasses.dataclass(frozen=True)
class ImageChat(sv.Objective):
    """An answer has its message's "weight", or 1. No other token has loss.

    Attributes:
        patch_size: A patch's side, in pixels.
    """

    patch_size: int = 14
    # Truncating could cut patches off, and the model would then lack a place for their features.
    too_long: str = "drop"

    def fields(self) -> dict[str, Any]:
        return {"messages": "any", "size": "any"}

    def features(self, tokenizer: sv.Tokenizer) -> dict[str, sv.Feature]:
        if tokenizer.eos_id is None or None in map(tokenizer.token_to_id, IMAGE_TOKENS):
            raise sv.DataError("The vocabulary needs EOS and the image tokens.", f"Pass extra_tokens={IMAGE_TOKENS}.")
        weights = sv.Feature(dtype="float32", holds_ids=False, follows="targets")
        return {"targets": sv.Feature(), "loss_mask": weights}

    def encode(self, record: dict[str, Any], tokenizer: sv.Tokenizer) -> dict[str, Any]:
        messages = record["messages"]
        if [message["role"] for message in messages for _ in message["content"].split(IMAGE)[1:]] != ["user"]:
            raise sv.BadRecordError(f"the messages don't have one {IMAGE}, in a user's turn.", "Mend the record.")

        def text(words: str) -> list[int]:
            # A message that spells `<im_patch>` must not get a place for a patch.
            return tokenizer.encode(words.strip(), parse_special_tokens=False)

        parts: list[tuple[list[Any], float]] = []
        for message in messages:
            before, image, after = message["content"].partition(IMAGE)
            parts.append((text(f"{message['role'].title()}:"), 0))
            if message["role"] == "assistant":
                parts.append(([*text(before), tokenizer.eos_id], message.get("weight", 1)))
            else:
                parts.append((text(before) + self._grid(record["size"], tokenizer) * bool(image) + text(after), 0))
        return {
            "targets": np.array([id for ids, _ in parts for id in ids], np.int32),
            "loss_mask": np.array([weight for ids, weight in parts for _ in ids], np.float32),
        }

    def _grid(self, size: list[int], tokenizer: sv.Tokenizer) -> list[Any]:
        rows, columns = (-(-pixels // self.patch_size) for pixels in size)
        return list(map(tokenizer.token_to_id, [START, *([PATCH] * columns + [COLUMN]) * rows, END]))


def converter() -> sv.LMFeatureConverter:
    """Gives each row one example and its image."""
    image = seqio.FeatureConverter.FeatureSpec(tf.string, rank=0)
    return sv.LMFeatureConverter(pack=False, passthrough_features={"image": image})


def register() -> seqio.Task:
    splits = dict.fromkeys(("train", "validation"), DEMO_IMAGES)
    options: dict[str, Any] = {"format": "jsonl", "field": None, "preprocess": read_image, "keep_fields": ["image"]}
    return sv.add_task("seqio_vocabs_demo_molmo", splits, VOCABULARY, ImageChat(), **options)


register()
