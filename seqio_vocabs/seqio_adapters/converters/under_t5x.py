"""What a converter must know when T5X calls it. T5X makes the converter itself, and tells it nothing."""

import dataclasses
import inspect

from seqio_vocabs.objectives.packing.format import RowSettings

# The framing that a resumed run has taken from its record. Its evaluation must frame the examples in the same way.
resumed: RowSettings | None = None


def is_called_by_t5x() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("t5x."):
        frame = frame.f_back
    return frame is not None


def for_t5x(settings: RowSettings) -> RowSettings:
    settings = settings.filled_from(resumed.framing_options()) if resumed else settings
    return dataclasses.replace(settings, reader="t5x")
