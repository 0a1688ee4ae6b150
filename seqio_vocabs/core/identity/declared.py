"""Every option of ours that is stored with a cache or a run, and what it decides. Nothing is found by reflection.

To add an option, give it a default that keeps the released behaviour, and list it here with `later`. It then counts
only where it isn't at that default, so nothing that users have stored is refused. Never rename or remove an entry.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

Decides = Literal["tokens", "examples", "neither"]


class Option(NamedTuple):
    # The tokens that a cache holds; only the examples and rows that are made of them; or neither.
    decides: Decides
    # Whether it is stored only where it isn't at its default.
    is_later: bool = False


TOKENS, EXAMPLES, NEITHER = Option("tokens"), Option("examples"), Option("neither")
# An option that can bring an earlier behaviour back. What was stored then must fit with any value of it, so its class
# stores it as `always_stored` says, and not from this table.
STORED_BY_ITSELF = NEITHER


def later(option: Option) -> Option:
    return option._replace(is_later=True)


_OF_CONVERSATIONS = {
    **dict.fromkeys(("template", "tools_field", "template_options", "float_weights"), TOKENS),
    "too_long": EXAMPLES,
    "other_roles": STORED_BY_ITSELF,
}
# By the name of the class that has them. A subclass has those of its bases too.
OPTIONS: dict[str, dict[str, Option]] = {
    "Documents": {"field": TOKENS},
    "LM": {"end_token": later(TOKENS)},
    "SpanCorruption": dict.fromkeys(("noise_density", "mean_noise_span_length", "prefix", "shrink_to_fit"), EXAMPLES),
    "PrefixLM": dict.fromkeys(("prefix", "mean_target_share"), EXAMPLES),
    "TextToText": {
        **dict.fromkeys(("inputs", "targets", "ragged", "inputs_eos", "targets_eos"), TOKENS),
        "targets_optional": later(TOKENS),
        **dict.fromkeys(("metric_fns", "postprocess_fn"), NEITHER),
    },
    "Chat": {"field": TOKENS, "loss_on": TOKENS, "split_at_reasoning": STORED_BY_ITSELF, **_OF_CONVERSATIONS},
    "Preference": {**dict.fromkeys(("prompt", "chosen", "rejected"), TOKENS), **_OF_CONVERSATIONS},
    "Prompts": {
        **dict.fromkeys(("field", "template", "tools_field", "template_options"), TOKENS),
        "too_long": EXAMPLES,
        "other_roles": STORED_BY_ITSELF,
        **dict.fromkeys(("metric_fns", "postprocess_fn"), NEITHER),
    },
    "Tokens": {
        **dict.fromkeys(("field", "loss_weights"), TOKENS),
        **dict.fromkeys(("labels", "attention_mask"), later(TOKENS)),
        "split": STORED_BY_ITSELF,
    },
    "ReadOptions": {
        **dict.fromkeys(("format", "delimiter", "quoted", "skip_bad_records"), TOKENS),
        **dict.fromkeys(("holdout", "subset"), later(TOKENS)),
        "all_files": STORED_BY_ITSELF,
    },
    "RowFormat": {
        **dict.fromkeys(("lengths", "is_joined", "packing", "start", "bos_id", "pad_id"), EXAMPLES),
        **dict.fromkeys(("loss_on_targets_only", "passthrough"), EXAMPLES),
        **dict.fromkeys(("max_segments", "zero_is_bos", "text_start", "framed", "dropped_eos"), later(EXAMPLES)),
    },
}

# The attributes of SeqIO's own sources that decide which records a split has. Its files are compared by themselves.
SEQIO_SOURCE_ATTRIBUTES = frozenset(
    ("_dataset_fn", "_reader", "_skip_header_lines", "reader_cls", "parse_fn", "feature_description", "decode_proto_fn")
)


def options_of(kind: type) -> dict[str, Option]:
    """The declared options of a class of ours, or of a user's subclass of one."""
    ours = (base for base in reversed(kind.__mro__) if base.__module__.startswith("seqio_vocabs."))
    return {name: option for base in ours for name, option in OPTIONS.get(base.__name__, {}).items()}


def values_of(thing: Any, decides: Collection[Decides] = ("tokens", "examples")) -> dict[str, Any]:
    """The values of those of its declared options that decide one of these things."""
    return {name: getattr(thing, name) for name, option in options_of(type(thing)).items() if option.decides in decides}


def is_at_default(thing: Any, name: str) -> bool:
    """Whether `name` is a field of the dataclass `thing`, and has its default value."""
    field = getattr(thing, "__dataclass_fields__", {}).get(name)
    if field is None:
        return False
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    value = getattr(thing, name)
    try:
        return value is default or (value == default) is True
    except (TypeError, ValueError):  # Arrays inside a collection have no one answer.
        return False
