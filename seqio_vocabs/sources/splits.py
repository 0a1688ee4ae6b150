"""Gives each split its own files, where a folder or a pattern holds several, as the datasets library would."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources import cards, readers
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.patterns import matching, root_of

# By split, the paths of its files.
Groups = dict[str, list[str]]

TRAIN = "train"
# The words by which the hub tells a file's split from its name, or from its folder's.
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9/]+")
# How the hub names the files that are pushed to it. Such a split may have any name.
_PUSHED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SUFFIXES = re.compile(r"\.[a-z_]+(\.(gz|zst|xz|bz2))?$")
_NAMED_FILES = 3
_ALL_FILES = {"all_files": True}


def usual_name(split: str) -> str:
    """Such as "validation" for "dev"."""
    return _SPLITS.get(split.lower(), split)


def is_for_evaluation(split: str) -> bool:
    return usual_name(split) in ("validation", "test", "heldout", "held_out", "holdout")


def is_obeyed(pattern: str, groups: Groups) -> bool:
    """A pattern for just one group is read whatever its name. But a folder of evaluation files is no train split."""
    if len(groups) != 1:
        return False
    ((name, paths),) = groups.items()
    return not (is_for_evaluation(name) and _is_folder(pattern, paths))


def _is_folder(pattern: str, paths: Sequence[str]) -> bool:
    return paths[0].startswith(pattern.removesuffix("/") + "/")


def files_of(split: str, pattern: str, groups: Groups) -> list[str]:
    """Those of the groups' files that the split reads."""
    if is_obeyed(pattern, groups) or (len(groups) == 1 and split != TRAIN):
        return next(iter(groups.values()))
    names = [split] if split in groups else [name for name in groups if usual_name(name) == usual_name(split)]
    if len(names) != 1:
        raise DataError(
            f"Of the splits that {pattern} holds, none is {split!r}: {_described(groups)}.",
            "Ask for one of those splits, or name the files that you mean. To read them all, pass all_files=True.",
            _ALL_FILES,
        )
    return groups[names[0]]


def by_split(pattern: str, paths: Sequence[str], options: ReadOptions) -> Groups:
    """`paths` are what the pattern matches. A card or a saved dataset's state decides, and else the files' names do."""
    if list(paths) == [pattern] or options.all_files:
        return {TRAIN: list(paths)}
    root = root_of(pattern, paths)
    if groups := _by_card(root, pattern, paths, options):
        return groups
    if any(path.endswith(".arrow") for path in paths):
        paths = _without_old_shards(pattern, paths)
        groups = {split: _under(f"{root}{split}/", paths) for split in cards.saved_splits(root) or ()}
        if groups and cards.saved_files(root) is not None:
            raise DataError(
                f"{root} holds both a saved Dataset and a saved DatasetDict, so one was written over the other.",
                "Remove the older one, or name the files that you mean.",
            )
    return _without_empty(groups) or by_names(root, pattern, paths, options)


def _by_card(root: str, pattern: str, paths: Sequence[str], options: ReadOptions) -> Groups:
    subsets, card = cards.read_subsets(root), os.path.join(root, cards.CARD)
    relative = [f"/{path.removeprefix(root)}" for path in paths]

    def groups_of(subset: cards.Subset) -> Groups:
        if not subset.patterns:
            folder = root if subset.folder == "." else f"{root}{subset.folder}/"
            return by_names(folder, pattern, in_folder, options) if (in_folder := _under(folder, paths)) else {}
        found: Groups = {}
        for split, patterns in subset.patterns.items():
            matched = {one: matching(f"/{one}", relative) for one in patterns}
            found[split] = sorted({root + path[1:] for files in matched.values() for path in files})
            missing = [one for one in patterns if not matched[one]]
            if found[split] and missing and _is_folder(pattern, paths):
                raise DataError(
                    f"{card} lists {named(missing)} for the split {split!r}, and that is missing or hidden.",
                    "Download the rest, or name the files that you mean.",
                )
        return _without_empty(found)

    if options.subset is not None:
        if options.subset not in subsets or not (groups := groups_of(subsets[options.subset])):
            known = f"{card} lists {', '.join(subsets)}" if subsets else f"there is no {card} that lists any"
            raise DataError(
                f"{pattern} has no file of the subset {options.subset!r}: {known}.",
                "Pass the dataset's own folder, and the name of one of its subsets.",
            )
        return groups
    defaults = [subset for subset in subsets.values() if subset.is_default]
    if len(defaults) == 1 and (groups := groups_of(defaults[0])):
        return groups
    present = {name: groups for name, subset in subsets.items() if (groups := groups_of(subset))}
    if len(present) > 1 or (present and defaults and _is_folder(pattern, paths)):
        raise DataError(
            f"{pattern} holds the subsets {', '.join(list(present)[:20])}, and {card} makes none of them the default.",
            f"Name one, as in subset={next(iter(present))!r}. To read every file, pass all_files=True.",
            {"subset": next(iter(present))},
        )
    return next(iter(present.values()), {})


def _without_old_shards(pattern: str, paths: Sequence[str]) -> list[str]:
    kept = set(paths)
    for folder in {os.path.dirname(path) for path in paths if path.endswith(".arrow")}:
        if (names := cards.saved_files(folder)) is None:
            continue
        listed = [os.path.join(folder, name) for name in names]
        if missing := [path for path in matching(pattern, listed) if path not in kept]:
            raise DataError(f"{folder}/state.json lists {named(missing)}, which is missing.", "Copy the folder again.")
        kept -= {path for path in paths if os.path.dirname(path) == folder}.difference(listed)
    # A pattern that names only other files is obeyed.
    return sorted(kept or paths)


def by_names(root: str, pattern: str, paths: Sequence[str], options: ReadOptions) -> Groups:
    """The splits that the paths name, below the folder `root`. Refuses files of which that isn't clear."""
    labels = dict(zip(paths, _labels([path.removeprefix(root) for path in paths], options), strict=True))
    if set(labels.values()) == {()}:
        return {TRAIN: list(paths)}
    # Beside the files that were pushed to the hub, any others are as likely their raw form as more data.
    pushed = {path for path in paths if _PUSHED.fullmatch(path.removeprefix(root))}
    groups: Groups = {}
    unclear = []
    # Beside records, a .bin or a .npy is more likely a model or an embedding than token ids.
    other_kind = (
        () if all(readers.format_by_suffix(x) == "flat" for x, splits in labels.items() if splits) else ("flat",)
    )
    for path, splits in labels.items():
        if len(splits) == 1 and (path in pushed or not pushed):
            groups.setdefault(splits[0], []).append(path)
        # Any other file, such as a dataset's script or a picture, is no data.
        elif len(splits) > 1 or options.format or readers.format_by_suffix(path) not in (None, *other_kind):
            unclear.append(path)
    if not groups and len(set(labels.values())) == 1:  # Such as a lone train_and_dev.jsonl.
        return {TRAIN: list(paths)}
    unclear += (path for group in groups.values() for path in _in_several_formats(group))
    if unclear:
        raise DataError(
            f"{pattern} holds files whose names give their split ({_described(groups) or 'but several at once'}), and "
            f"it is unclear which split these are of: {named(unclear)}.",
            "Give each split a pattern for its own files, or list them. To read them all, pass all_files=True.",
            _ALL_FILES,
        )
    return groups


def _in_several_formats(paths: Sequence[str]) -> list[str]:
    """Such as train.csv beside train.jsonl, which usually hold the same records."""
    by_stem = collections.defaultdict(list)
    for path in filter(readers.format_by_suffix, paths):
        by_stem[_SUFFIXES.sub("", path)].append(path)
    return [path for copies in by_stem.values() if len(copies) > 1 for path in copies]


def _labels(names: Sequence[str], options: ReadOptions) -> list[tuple[str, ...]]:
    """For each relative path, the splits that it names."""
    pushed = [_PUSHED.fullmatch(name) for name in names]
    of_folders = [_splits_in(os.path.dirname(name)) for name in names]
    if len(set(of_folders)) == 1:  # A folder that all the files lie in says nothing about any of them.
        of_folders = [()] * len(names)
    if options.format == "text_file":
        # Each file is a document, and a name such as test_io.py or a folder such as test/ may be a part of the data.
        return of_folders if all(of_folders) else [()] * len(names)
    return [
        (found[1],) if found else folder or _splits_in(os.path.basename(name))
        for name, found, folder in zip(names, pushed, of_folders, strict=True)
    ]


def _splits_in(name: str) -> tuple[str, ...]:
    return tuple(sorted({_SPLITS[word] for word in _SEPARATORS.split(name.lower()) if word in _SPLITS}))


def _under(folder: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.startswith(folder)]


def _without_empty(groups: Groups) -> Groups:
    return {split: paths for split, paths in groups.items() if paths}


def _described(groups: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{split!r} has {named(paths)}" for split, paths in list(groups.items())[:10])


def named(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_FILES
    return ", ".join(paths[:_NAMED_FILES]) + (f" and {more:,} more" if more > 0 else "")
