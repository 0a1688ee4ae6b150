"""The objectives that can be asked for by a name."""

import importlib
from collections.abc import Mapping

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.denoising import PrefixLM, SpanCorruption

# Each one's module and class. A reader of plain text then needn't import what conversations need.
OBJECTIVES = {
    "lm": "lm.LM",
    "span_corruption": "denoising.SpanCorruption",
    "prefix_lm": "denoising.PrefixLM",
    "text_to_text": "text_to_text.TextToText",
    "chat": "chat.objective.Chat",
    "preference": "preference.Preference",
    "prompts": "prompts.Prompts",
    "tokens": "tokens.Tokens",
}
UL2 = "ul2"
# UL2's denoisers (Tay et al., 2022, table 1): regular, extreme and sequential, each after its mode's prompt.
_UL2_SPANS = (
    ("[NLU]", 3, 0.15),
    ("[NLU]", 8, 0.15),
    *(("[NLG]", *x) for x in ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))),
)


def objective_of(objective: Objective | str, **options: object) -> Objective:
    """Returns the objective itself or, for a name, that objective with these options."""
    if isinstance(objective, str) and objective in OBJECTIVES:
        module, _, name = OBJECTIVES[objective].rpartition(".")
        return getattr(importlib.import_module(f"seqio_vocabs.objectives.{module}"), name)(**options)
    if not isinstance(objective, Objective):
        raise DataError(
            f"There is no objective {objective!r}.", f"Pass one of {', '.join(OBJECTIVES)}, or an object such as LM()."
        )
    return objective


def ul2_objectives(name: str, field: str = "text") -> Mapping[str, Objective]:
    """The seven objectives of UL2, by the names of their Tasks in the Mixture `name`."""
    spans: dict[str, Objective] = {
        f"{name}_span{length}_noise{round(100 * density)}": SpanCorruption(field, density, length, prompt, True)
        for prompt, length, density in _UL2_SPANS
    }
    return spans | {f"{name}_prefix": PrefixLM(field, "[S2S]", 0.25)}
