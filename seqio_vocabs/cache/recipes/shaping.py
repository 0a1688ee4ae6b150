"""What a reader needs to know of an objective to make examples of a cache's tokens. A manifest stores it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import declared, describing
from seqio_vocabs.core.identity.comparing import Settings, as_json
from seqio_vocabs.objectives import blocks
from seqio_vocabs.objectives.base import Feature, Features, Lengths, Objective, inherits
from seqio_vocabs.objectives.denoising import PrefixLM, SpanCorruption
from seqio_vocabs.objectives.lm import LM, Splitting
from seqio_vocabs.objectives.packing.framing import ExampleKind

ShapingKind = Literal["whole documents", "split documents", "span corruption", "prefix LM", "own shape", "draws"]
_KINDS: dict[ShapingKind, Any] = {
    "span corruption": SpanCorruption,
    "prefix LM": PrefixLM,
    "split documents": Splitting,
    "whole documents": Objective,
}
_PLAIN = ("name", "kind", "too_long", "lacks_bos", "is_sequence", "truncates", "appended")


@dataclasses.dataclass(frozen=True)
class Shaping:
    """An objective without its `encode`, as plain values. Only a user's own `shape` needs the objective itself.

    Attributes:
        name: That of the objective's class, for messages.
        kind: With "draws", the cache holds the finished examples of a hand-written Task, for one seed.
        options: The values of its declared options that decide the examples and not the tokens.
        lacks_bos: Whether a conversation's BOS was left out of the cache because it is id 0.
        is_sequence: Whether an example is the model's whole sequence, so that nothing goes before it.
        truncates: Whether "split documents" are truncated instead, as ids with labels are from rows version 2 on.
        appended: By feature, the EOS that a hand-written Task appends after its cache.
    """

    name: str
    kind: ShapingKind
    options: Mapping[str, Any]
    features: Features
    too_long: str
    lacks_bos: bool
    objective: Objective | None = None
    is_sequence: bool = False
    truncates: bool = False
    appended: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, objective: Objective, tokenizer: Any) -> Self:
        kinds = (kind for kind, owner in _KINDS.items() if inherits(objective, owner, "shape", "shape_batch"))
        kind: ShapingKind = next(kinds, "own shape")
        options = {name: x for name, x in declared.values_of(objective, ["examples"]).items() if name != "too_long"}
        return cls(
            name=type(objective).__name__,
            kind=kind,
            options=options,
            features=dict(objective.features(tokenizer)),
            too_long=objective.too_long,
            lacks_bos=objective._lacks_bos(tokenizer),
            objective=objective if kind == "own shape" else None,
            is_sequence=objective._is_sequence(tokenizer),
            truncates=isinstance(objective, Splitting) and objective._truncates(),
        )

    def as_json(self) -> dict[str, Any]:
        features = {name: dataclasses.asdict(feature) for name, feature in self.features.items()}
        return {name: getattr(self, name) for name in _PLAIN} | {"options": as_json(self.options), "features": features}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        features = {name: Feature(**feature) for name, feature in record["features"].items()}
        plain = {name: record[name] for name in _PLAIN if name in record}
        return cls(**plain, options=record["options"], features=features)

    def example_kind(self, tokenizer: Any) -> ExampleKind:
        inputs_eos = tokenizer.eos_id if "inputs" in self.features and self.features["inputs"].add_eos else None
        return ExampleKind(tokenizer._framing, self.is_sequence, self.lacks_bos, inputs_eos)

    def _built_in(self) -> Objective | None:
        """An objective of ours that shapes in the same way."""
        if self.kind in ("span corruption", "prefix LM"):
            return _KINDS[self.kind](**self.options)
        return LM("text") if self.kind == "split documents" else None

    def plan(self, tokenizer: Any, lengths: Lengths) -> blocks.ShapePlan:
        return blocks.plan_of(objective, tokenizer, lengths) if (objective := self._built_in()) else None

    def check(self) -> None:
        """Refuses an objective whose examples can't be made one by one."""
        if self.kind != "own shape":
            return
        if self.objective is None:
            raise DataError(
                f"The cache was made for {self.name}, whose `shape` is your own code.", f"Pass objective={self.name}()."
            )
        if not any(inherits(self.objective, kind, "shape_batch") for kind in (Objective, SpanCorruption)):
            raise DataError(
                f"{self.name}.shape_batch may join documents, so a deterministic dataset can't make one row at a time.",
                "Override shape instead, and join them with packing='concat'.",
            )

    def settings(self) -> Settings:
        """All that decides the examples, beside the cached tokens, the lengths, and any code of the user's."""
        settings = describing.describe_options(objective, ["examples"]) if (objective := self._built_in()) else {}
        settings |= {f"the EOS after {name}": id for name, id in self.appended.items()}
        return settings | {"the objective": self.name if self.objective else self.kind, "too_long": self.too_long}
