"""The rows of a table: results that differ only by seed or fold, under one name."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import pandas as pd

from hpc_retina import builtin
from hpc_retina.errors import UserError, suggest
from hpc_retina.tasks.comparison.results import Result

_WORD = re.compile(r"(?:seed|fold|(?<![^\W\d_])[sf])[-_= ]?\d+|[^\W\d_]+|\d+|.", re.IGNORECASE)
_NUMBERED = re.compile(r"(seed|fold|[sf]|[-_= \d])*", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One method of the table."""

    name: str
    results: Sequence[Result]

    @cached_property
    def pools_folds(self) -> bool:
        """Whether its folds were scored on their own held-out patients, and not on shared ones."""
        ids = {
            result.origin.fold: {i for scores in result.scores.values() for i in scores.rows["id"]}
            for result in self.results
        }
        total = sum(map(len, ids.values()))
        return len(ids) > 1 and 0 < total == len(set().union(*ids.values()))

    @cached_property
    def repeats(self) -> list[list[Result]]:
        """Each repeat of the experiment: one result, or one for each fold that is pooled."""
        if not self.pools_folds:
            return [[result] for result in self.results]
        folds = defaultdict(list)
        for result in sorted(self.results, key=lambda result: result.origin.seeds):
            folds[result.origin.fold].append(result)
        if len({len(results) for results in folds.values()}) > 1:
            counts = ", ".join(f"{fold} has {len(folds[fold])}" for fold in sorted(folds))
            raise UserError(
                f"The folds of {self.name} have different numbers of seeds: {counts}.\n"
                "Give every fold of each seed."
            )
        return [list(results) for results in zip(*folds.values(), strict=True)]

    @property
    def made_of(self) -> str:
        """Such as "3 seeds of 5 folds". Empty for a single result."""
        folds = len({result.origin.fold for result in self.results})
        seeds, rest = divmod(len(self.results), folds)
        if rest or len({result.origin.family for result in self.results}) > 1:
            return f"{len(self.results)} results"
        counts = {"seeds": seeds, "folds": folds}
        return " of ".join(f"{count} {noun}" for noun, count in counts.items() if count > 1)

    def notes(self) -> list[str]:
        """What is unusual about its results or its folds."""
        total = len(self.results)
        caveats = Counter(caveat for result in self.results for caveat in result.caveats)
        notes = [
            f"{self.name} {caveat}{f' in {count} of its {total} results' if total > 1 else ''}."
            for caveat, count in caveats.items()
        ]
        return notes + self._fold_notes()

    def _fold_notes(self) -> list[str]:
        folds = {result.origin.fold for result in self.results} - {""}
        if len(folds) > 1 and self.results[0].scores and not self.pools_folds:
            return [f"The folds of {self.name} share their scored images, so they are averaged."]
        total = max((int(fold.partition("/")[2]) for fold in folds), default=0)
        if len(folds) < total:
            return [f"{self.name} has only {len(folds)} of its {total} folds."]
        return []

    def scored_rows(self, group: str) -> list[pd.DataFrame]:
        """For each repeat, the images of one group of scores, by id. Empty if any has none."""
        tables = [
            [result.scores[group].rows for result in repeat if group in result.scores]
            for repeat in self.repeats
        ]
        if not all(tables):
            return []
        return [pd.concat(folds).set_index("id", drop=False) for folds in tables]


def make_rows(
    results: Sequence[Result], labels: Mapping[Path, str], names: Sequence[str]
) -> tuple[list[Row], list[Row]]:
    """The rows of the controls, and those of `results` in their order."""
    _check_comparable(results)
    families: dict[tuple[str, int], list[Result]] = defaultdict(list)
    copies = Counter[str]()
    for result in results:  # an exact repeat is no further seed, so it gets a row of its own
        copies[repr(result.origin)] += 1
        families[result.origin.family, copies[repr(result.origin)]].append(result)
    groups = list(families.values())
    defaults = _default_names(groups, labels)
    if names and len(names) != len(groups):
        raise UserError(
            f"--names gives {len(names)} names, and the folders make {len(groups)} rows: "
            f"{', '.join(defaults)}.\nGive one for each, in that order."
        )
    named: dict[str, list[Result]] = defaultdict(list)
    for name, group in zip(names or defaults, groups, strict=True):
        named[name] += group
    rows = [Row(name, group) for name, group in named.items()]
    controls = defaultdict(list)
    for result in rows[0].repeats[0]:
        for control in result.controls:
            name = f"{control.name} (control)" if control.name in named else control.name
            controls[name].append(replace(control, origin=result.origin))
    return [Row(name, group) for name, group in controls.items()], rows


def _check_comparable(results: Sequence[Result]) -> None:
    first = results[0]
    stated: dict[str, Result] = {}
    for result in results:
        if result.kind != first.kind:
            raise UserError(
                f"{first.folder} is {first.kind}, and {result.folder} is {result.kind}.\n"
                "Compare one kind at a time."
            )
        for condition, value in result.conditions.items():
            other = stated.setdefault(condition, result)
            if other.conditions[condition] != value:
                raise UserError(
                    f"{other.folder} and {result.folder} differ in {condition}, so their figures "
                    "cannot be compared.\nScore both in the same way, or compare them apart."
                )


def folder_labels(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder's path, without the parts at its start and end that all of them share."""
    own = [folder for folder in folders if folder.parent != builtin.FOLDER]
    parts = [folder.parts for folder in own]
    shortest = min(map(len, parts), default=0)
    start = min(_shared_start(parts), shortest - 1)
    end = min(_shared_start([part[::-1] for part in parts]), shortest - start - 1)
    if start > 1 and all(
        _NUMBERED.fullmatch(word) for p in parts for word in p[start : len(p) - end]
    ):
        start -= 1  # cv/fold1 says more than fold1
    labels = {folder: str(Path(*folder.parts[start : len(folder.parts) - end])) for folder in own}
    return {folder: labels.get(folder) or builtin.display_name(folder) for folder in folders}


def _shared_start(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _default_names(groups: Sequence[Sequence[Result]], labels: Mapping[Path, str]) -> list[str]:
    """What the names of each group's folders share: `ours-seed0` and `ours-seed1` give `ours`."""
    own = [[result.name or labels[result.folder] for result in group] for group in groups]
    shared = []
    for names, group in zip(own, groups, strict=True):
        places = zip(*map(_WORD.findall, names), strict=False)
        text = "".join(words[0] for words in places if len(set(words)) == 1)
        text = re.sub(r"([-_/. ])[-_/. ]+", r"\1", text).strip("-_/. ")
        shared.append(names[0] if len(group) == 1 else text or names[0])
    unique = [n if shared.count(n) == 1 else names[0] for n, names in zip(shared, own, strict=True)]
    return [n if unique.count(n) == 1 else f"{n} ({at})" for at, n in enumerate(unique, 1)]


def choose_baseline(rows: Sequence[Row], given: Sequence[Row], wanted: str | Path | None) -> Row:
    """The row of `rows` that is named `wanted`, or the one of `given` that holds that folder."""
    if wanted is None:
        return rows[0]
    matches = [row for row in rows if row.name == wanted]
    matches += [row for row in rows if row.name.casefold() == str(wanted).casefold()]
    matches += [row for row in given if any(result.folder == wanted for result in row.results)]
    if not matches:
        hint = suggest(str(wanted), [row.name for row in rows])
        raise UserError(f"--baseline {wanted} is none of the table's rows. {hint}")
    return matches[0]
