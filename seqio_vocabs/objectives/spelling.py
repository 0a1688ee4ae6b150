"""The warning for data that spells a special token, which then stays text."""

from collections.abc import Iterable

from seqio_vocabs.sources import remarks


def remark_on_spelled(markers: Iterable[str]) -> None:
    for marker in markers:
        cause = (
            f"the data spells {marker}, which stays text here, though an inference server would give the model that "
            "token."
        )
        hint = f"If the token is meant, pass parse_special_tokens={[marker]}."
        remarks.add(remarks.Remark("spelled_markers", cause, hint, marker))
