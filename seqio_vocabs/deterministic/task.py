"""A Task as a reader knows it: a name, a cache, and how examples are made of that."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.cache.store.draws import label
from seqio_vocabs.cache.store.tokenizer import CachedTokenizer
from seqio_vocabs.core import hashing
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing, declared, describing
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.core.once import fill
from seqio_vocabs.deterministic import draws
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS, Examples, Joined, Prefixes, SplitExamples, Whole, Windows
from seqio_vocabs.deterministic.view_data import ViewData
from seqio_vocabs.migrations import states
from seqio_vocabs.migrations.rows import with_first_defaults
from seqio_vocabs.objectives import fitting
from seqio_vocabs.objectives.base import Features, Objective, describe_shaping
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanPlan
from seqio_vocabs.objectives.packing.format import ROWS_VERSIONS, RowFormat, RowSettings
from seqio_vocabs.objectives.packing.framing import row_format


@dataclasses.dataclass(frozen=True, eq=False)
class OpenTask:
    """A Task whose cache has been found and checked. It holds no data, so it pickles small.

    Attributes:
        settings: All that decides its examples, beside the cached tokens and the lengths.
        first_settings: The objective's settings as a state of version 1 has them, where they are known.
        opened_draws: By their lengths, the results of `data_at`.
    """

    name: str
    data: CachedData
    shaping: Shaping
    tokenizer: CachedTokenizer
    settings: Settings
    first_settings: Settings | None = None
    parse_special_tokens: bool | Collection[str] = False
    opened_draws: dict[str, tuple[CachedData, ...]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        name: str,
        data: CachedData,
        objective: Objective,
        tokenizer: Any,
        parse_special_tokens: bool | Collection[str],
        described: Settings | None = None,
    ) -> Self:
        """`described` is the result of `describe_shaping(objective)`, if that was taken before the objective ran."""
        # The user's own code may ask the tokenizer for anything, and so gets the real one.
        is_built_in = type(objective).__module__.startswith("seqio_vocabs.objectives")
        shaping = Shaping.of(objective, tokenizer if is_built_in else tokenizer.loaded.parsing(parse_special_tokens))
        shaping.check()
        settings = shaping.settings()
        if shaping.objective:
            # The last two decide only the order of a stream.
            others = {"shaping", *declared.values_of(objective, ["tokens"]), "shuffle_buffer_size", "stream_version"}
            described = described or describe_shaping(objective).settings
            settings |= {path: value for path, value in described.items() if path.partition(".")[0] not in others}
        return cls(name, data, shaping, tokenizer, settings, states.first_settings_of(objective), parse_special_tokens)

    @property
    def has_draws(self) -> bool:
        """Whether its examples are cached for each set of lengths. Then `data` is just one of those caches."""
        return self.shaping.kind == "draws"

    def data_at(self, lengths: Mapping[str, int]) -> tuple[CachedData, ...]:
        """The caches that the epochs take in turn, at these lengths."""
        if not self.has_draws:
            return (self.data,)
        return fill(self.opened_draws, label(lengths), lambda: self._draws_at(lengths))

    def _draws_at(self, lengths: Mapping[str, int]) -> tuple[CachedData, ...]:
        if not isinstance(data := self.data, ViewData):
            return draws.open_like(data, lengths)
        by_draw = zip(*(draws.open_like(member, lengths) for member in data.members), strict=False)
        return tuple(ViewData(members, data.choice) for members in by_draw)

    def for_workers(self, tags: bool) -> Self:
        """Returns this Task without its tokenizer, if the rows don't need that, so that a worker needn't load it."""
        if self.shaping.objective or (tags and not self.tokenizer.has_copy):
            return self
        light = self.tokenizer.light(self.data.cache.folder, self.shaping.options.get("prefix", ""))
        return dataclasses.replace(self, tokenizer=light)

    @property
    def features(self) -> Features:
        """The objective's features. Those straight from the cache have its types, which may depend on the data."""
        columns = {} if self.shaping.objective else self.data.columns
        return {
            name: dataclasses.replace(feature, **columns[name]._asdict()) if name in columns else feature
            for name, feature in self.shaping.features.items()
        }

    def format(self, rows: RowSettings, lengths: Mapping[str, int]) -> RowFormat:
        """Refuses rows or lengths that can't hold this Task's examples."""
        features = self.features
        kept = [name for name in rows.passthrough if name in self.data.columns]
        if rows.rows_version == 1:
            rows = with_first_defaults(rows, self.tokenizer.bos_id, self.tokenizer.pad_id)
        format = row_format(rows, lengths, [*features, *kept], self.shaping.example_kind(self.tokenizer))
        # A cache's columns leave out matrices.
        matrices = features.keys() - self.data.columns.keys() if self.shaping.name == "seqio.Task" else ()
        wrong = [x for x in format.lengths if x in matrices or (features[x].dtype, features[x].rank) != ("int32", 1)]
        if wrong:
            raise DataError(
                f"Task {self.name} has the feature {wrong[0]!r} with a type or a rank that a row can't hold.",
                "Make it int32 of rank 1.",
            )
        return format

    def cutting(self, rows_version: int) -> Settings:
        """How rows version 2 cuts this Task's long examples otherwise than version 1, if it does."""
        ways = {"truncates": self.shaping.truncates, "drops_ties": fitting.is_pair(self.shaping.features)}
        return {name: True for name, applies in ways.items() if applies and rows_version > 1}

    def examples(
        self,
        format: RowFormat,
        lengths: Mapping[str, Any],
        *,
        seed: int = 0,
        mixes: bool = False,
        order_version: int = 1,
        rows_version: int = ROWS_VERSIONS[-1],
        excluded: np.ndarray = NO_DOCUMENTS,
    ) -> Examples:
        data, *later_data = self.data_at(lengths)
        shaping, cutting, lengths = self.shaping, self.cutting(rows_version), format.example_lengths(lengths)
        plan = None if "truncates" in cutting else shaping.plan(self.tokenizer, lengths)
        is_joined = isinstance(plan, int) and format.packing == "concat" and order_version > 1
        settings = [
            data.key,
            self.settings | cutting,
            repr(sorted(lengths.items())),
            describing.whole_options(format),
            is_joined,
        ]
        common: dict[str, Any] = {
            "task_name": self.name,
            "data": data,
            "features": self.features,
            "lengths": lengths,
            "format": format,
            "too_long": shaping.too_long,
            "digest": comparing.digest(settings),
            "key": hashing.key_of(seed, self.name),
            "mixes": mixes,
            "excluded": excluded,
            "drops_ties": "drops_ties" in cutting,
        }
        if shaping.objective:
            from seqio_vocabs.deterministic.shaped import Shaped  # It imports the tokenizers' libraries.

            tokenizer = self.tokenizer.loaded.parsing(self.parse_special_tokens)
            return Shaped(**common, objective=shaping.objective, tokenizer=tokenizer)
        if isinstance(plan, SpanPlan):
            return Windows(**common, plan=plan)
        if isinstance(plan, PrefixPlan):
            return Prefixes(**common, size=plan.piece, plan=plan)
        if plan is None:
            later: Any = (common | {"data": x, "digest": comparing.digest([x.key, settings])} for x in later_data)
            return Whole(**common, appended=shaping.appended, later_draws=tuple(Whole(**draw) for draw in later))
        return Joined(**common) if is_joined else SplitExamples(**common, size=plan)
