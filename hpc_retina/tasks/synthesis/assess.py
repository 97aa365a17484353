"""`assess --reference`: whether synthetic sets look real, and whether they copy patients."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import REPORT, TABLE, TableJob
from hpc_retina.cluster.versions import installed
from hpc_retina.config.base import flag
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.nn.dinov2 import SIDE, Features
from hpc_retina.store import pretrained
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.resampling import resize_mask, resize_photograph
from hpc_retina.store.runs import PATIENT_DATA, SCREEN
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.tables import class_name, labelled, write_csv
from hpc_retina.store.tensors import default_cache, remembered
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.synthesis.comparison import (
    COLUMNS,
    FLOOR,
    MIN_SAMPLE,
    Sample,
    channel_statistics,
    compare,
    compare_classes,
    sample_size,
    standardised_gaps,
)
from hpc_retina.tasks.synthesis.evaluated_sets import (
    EvaluatedSet,
    open_evaluated_sets,
    open_reference,
)
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.report import write_closest_pairs, write_synthesis_report
from hpc_retina.tasks.synthesis.verdicts import synthesis_verdicts
from hpc_retina.tasks.synthesis.vessels import VesselMeter
from hpc_retina.training.devices import pick_device

PAIRS = f"{PATIENT_DATA}/closest_pairs.html"
_PAIR_COUNT, _GRID_COUNT, _BATCH = 16, 24, 64
_INTERNAL = ["position", "patient", "patient_known", "sampled", "features", "closest"]


def make_job(options: AssessSettings) -> "SynthesisAssessment":
    unused = options.model_fields_set & {"backbone", "cache"}
    if unused and not options.features:
        raise UserError(f"{flag(min(unused))} has no effect with --no-features. Leave it out.")
    backbone = None
    try:
        backbone = pretrained.fetch(options.backbone) if options.features else None
    except pretrained.Unreachable as error:
        say(f"{error}\nGoing on without the figures that need it.")
    return SynthesisAssessment(options, backbone)


@dataclass
class SynthesisAssessment(TableJob):
    """Compares synthetic sets with real images. `sources` are those sets, then the reference."""

    options: AssessSettings
    backbone: Path | None

    command = "assess"

    @cached_property
    def evaluated_sets(self) -> list[EvaluatedSet]:
        return open_evaluated_sets(self.options.sets, self.options.where, self.options.runs)

    @cached_property
    def _reference(self) -> tuple[ImageSet, pd.Index, list[str]]:
        assert self.options.reference
        where, other_cohort = self.options.where, self.options.other_cohort
        return open_reference(self.options.reference, where, self.evaluated_sets, other_cohort)

    @cached_property
    def _features(self) -> Features | None:
        return Features(self.backbone) if self.backbone else None

    @cached_property
    def _screens(self) -> list[Screen | None]:
        """A set without its run is screened against the reference's train split."""
        fallback = None
        if not all(evaluated.run for evaluated in self.evaluated_sets):
            dataset = ImageDataset.of([ImageSet(self._reference[0].path)], self._size)
            train, val = (
                dataset.subset(dataset.table["split"] == split) for split in ("train", "val")
            )
            fallback = Screen.of(train, val) if len(train) else None
        return [
            Screen.load(c.run.path / SCREEN, pick_device(exact=True)) if c.run else fallback
            for c in self.evaluated_sets
        ]

    @cached_property
    def _vessels(self) -> VesselMeter:
        return VesselMeter(self._size)

    @cached_property
    def _conditions(self) -> list[str]:
        """The columns that sets were conditioned on, and that the reference has too."""
        conditions = {evaluated.condition for evaluated in self.evaluated_sets}
        return [str(column) for column in self._reference[0].table if column in conditions]

    @property
    def _size(self) -> int:
        return min(source.size for source in self.sources())

    def sources(self) -> list[ImageSet]:
        return [*(evaluated.images for evaluated in self.evaluated_sets), self._reference[0]]

    def settings(self) -> dict[str, Any]:
        return self.options.model_dump(include={"where", "sample", "other_cohort"})

    def inputs(self) -> dict[str, Any]:
        reference, scored, notes = self._reference
        for evaluated in self.evaluated_sets:
            if (recipe := evaluated.images.manifest["recipe"])["command"] == "enhance":
                raise UserError(
                    f"{evaluated.images.path} is an enhanced set. Give the --data of its "
                    f"`{recipe['command']}` command as --input."
                )
        counts = [sum(evaluated.images.shard_counts.values()) for evaluated in self.evaluated_sets]
        sampled = scored[self._sample_ranks(len(scored))]
        if (
            not len(scored)
            or sample_size(reference.table["patient"][sampled], *counts) < MIN_SAMPLE
        ):
            raise UserError(
                f"Too few images: each set needs {MIN_SAMPLE}, and the reference twice that from "
                f"several unseen patients; it has {len(sampled):,}.\n{notes[-1]}"
            )
        return {
            "sets": [evaluated.images.identity for evaluated in self.evaluated_sets],
            "runs": [evaluated.run and evaluated.run.identity for evaluated in self.evaluated_sets],
            "reference": reference.identity,
            "backbone": self._features and self._features.identity,
        }

    def _sampled(self, source: int, shard: int, table: pd.DataFrame) -> np.ndarray:
        """Which of a shard's rows are among the set's sample, a fixed random one."""
        if source == len(self.evaluated_sets):
            scored = self._reference[1]
            total, ranks = len(scored), scored.get_indexer(table.index)
        else:
            counts = self.evaluated_sets[source].images.shard_counts
            total, before = sum(counts.values()), sum(n for s, n in counts.items() if s < shard)
            ranks = before + np.arange(len(table))
        return np.isin(ranks, self._sample_ranks(total))

    def _sample_ranks(self, total: int) -> np.ndarray:
        return np.sort(
            np.random.default_rng(0).choice(total, min(total, self.options.sample), False)
        )

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        images, real = self.sources()[source], source == len(self.evaluated_sets)
        table = images.shard_table(shard)
        if not len(table := table[table.index.isin(self._reference[1])] if real else table):
            return pd.DataFrame()

        rows = pd.DataFrame(
            {
                "set": FLOOR if real else self.evaluated_sets[source].name,
                "id": table["id"].to_numpy(),
                "position": table.index,
                "patient": table["patient"].to_numpy(),
                "patient_known": np.asarray(table.get("patient_known", True)),
                "sampled": self._sampled(source, shard, table),
                "copy_score": np.nan,
                "closest": "",
            }
        )
        for column in self._conditions:
            rows[_class_column(column)] = ""
            if column in table:
                known = labelled(table[column]).to_numpy()
                names = [class_name(column, label) for label in table[column][known]]
                rows.loc[known, _class_column(column)] = names
        if not real and (screen := self._screens[source]):
            batches = (table.index[at : at + _BATCH] for at in range(0, len(table), _BATCH))
            found = [screen.closest([images.image(at) for at in batch]) for batch in batches]
            scores, nearest = map(np.concatenate, zip(*found, strict=True))
            rows["copy_score"], rows["closest"] = scores, [screen.ids[row] for row in nearest]
        return rows.join(self._described(images, shard, rows))

    def _described(self, images: ImageSet, shard: int, rows: pd.DataFrame) -> pd.DataFrame:
        """Every row's measures, and the sampled rows' features. Both are cached for those."""
        size, network = self._size, self._features
        names, segmenter = [*COLUMNS, *self._vessels.names], self._vessels.run

        def pictures(positions: Iterable[int]) -> Iterator[np.ndarray]:
            return (resize_photograph(images.image(at), images.mask(at), size) for at in positions)

        def measures(positions: list[int]) -> np.ndarray:
            table = np.empty((len(positions), len(names)))
            for row, image, position in zip(table, pictures(positions), positions, strict=True):
                fov = resize_mask(images.mask(position), size)
                values = channel_statistics(image, fov) | self._vessels.measure(image, fov)
                row[:] = [values[name] for name in names]
            return table

        values, cached = np.empty((len(rows), len(names))), rows["sampled"] & bool(network)
        values[~cached] = measures(rows["position"][~cached].tolist())
        vectors = pd.Series([None] * len(rows), dtype=object)
        if network and (positions := rows["position"][cached].tolist()):
            cache = self.options.cache or default_cache()
            key = images.manifest["shards"][shard]["sha256"], images.shard_start(shard), size
            values[cached] = remembered(
                cache, [installed(), segmenter and segmenter.identity, key], positions, measures
            )
            found = remembered(
                cache, [network.cache_key, key], positions, lambda at: network.of(pictures(at))
            )
            vectors[cached] = pd.Series(list(found), rows.index[cached], dtype=object)
        return pd.DataFrame(values, columns=names).assign(features=vectors)

    def conclude(self) -> dict[str, Any]:
        kept: list[pd.DataFrame] = []
        closest: dict[str, pd.DataFrame] = {}
        screens = {
            evaluated.name: s
            for evaluated, s in zip(self.evaluated_sets, self._screens, strict=True)
            if s
        }
        counts, flagged = Counter[str](), Counter[str]()

        def public_rows() -> Iterator[pd.DataFrame]:
            for rows in self.measured():
                name = rows["set"].iloc[0]
                counts[name] += len(rows)
                kept.append(rows[rows["sampled"]])
                if name in screens:
                    flagged[name] += int((rows["copy_score"] > screens[name].threshold).sum())
                    candidates = pd.concat([rows, *([closest[name]] if name in closest else [])])
                    closest[name] = candidates.nlargest(_PAIR_COUNT, "copy_score")
                # The table may travel with the report, so it names no real image.
                yield rows.drop(columns=_INTERNAL).assign(**({"id": ""} if name == FLOOR else {}))

        write_csv(self.out / TABLE, public_rows())
        samples = {
            str(name): _sample(rows) for name, rows in pd.concat(kept).groupby("set", sort=False)
        }
        sets = {name: sample for name, sample in samples.items() if name != FLOOR}
        facts = {
            "kind": "synthesis assessment",
            "size": self._size,
            "backbone": self._features
            and f"{Path(self.options.backbone).name}, class token at {SIDE} px",
            "vessels": {
                "method": self._vessels.method,
                "measures": self._vessels.names,
                "gaps": {
                    name: standardised_gaps(sample, samples[FLOOR], self._vessels.names)
                    for name, sample in sets.items()
                },
            },
            "images": dict(counts),
            **compare(sets, samples[FLOOR]),
            "classes": {column: self._by_class(column, samples) for column in self._conditions},
            "copies": {
                evaluated.name: {
                    "flagged": flagged[evaluated.name],
                    "threshold": screens[evaluated.name].threshold,
                    "redrawn": (evaluated.images.manifest["synthetic"] or {}).get("redrawn"),
                    "training_known": bool(evaluated.run),
                }
                for evaluated in self.evaluated_sets
                if evaluated.name in screens
            },
            "notes": [*self._reference[2], *unknown_patients_notes([samples[FLOOR].rows])],
        }
        write_synthesis_report(self.out / REPORT, facts, samples, self._grids(samples))
        if closest:
            write_closest_pairs(self.out / PAIRS, self._pairs(closest), facts["copies"])
        verdicts = synthesis_verdicts(facts)
        lines = [f"{name}: {text}" for name in verdicts for _, text in verdicts[name]]
        return {**facts, "summary": [*facts["notes"], *lines]}

    def _by_class(self, column: str, samples: dict[str, Sample]) -> dict[str, Any]:
        names = [each.name for each in self.evaluated_sets if each.condition == column]
        sets = {name: samples[name] for name in names}
        return compare_classes(sets, samples[FLOOR], _class_column(column))

    def _grids(self, samples: dict[str, Sample]) -> dict[str, list[np.ndarray]]:
        """Only images that `generate` drew and that pass their own run's screen may be shown."""
        grids = {}
        for evaluated, screen in zip(self.evaluated_sets, self._screens, strict=True):
            if evaluated.run and screen:
                rows = samples[evaluated.name].rows
                safe = rows["position"][rows["copy_score"] <= screen.threshold][:_GRID_COUNT]
                grids[evaluated.name] = [evaluated.images.image(position) for position in safe]
        return grids

    def _pairs(self, closest: dict[str, pd.DataFrame]) -> dict[str, list[dict[Any, Any]]]:
        real = ImageSet(self._reference[0].path)
        places = dict(zip(real.table["id"], real.table.index, strict=True))
        return {
            evaluated.name: [
                {
                    **row,
                    "drawn": evaluated.images.image(row["position"]),
                    "real": real.image(places[row["closest"]])
                    if row["closest"] in places
                    else None,
                }
                for row in closest[evaluated.name].to_dict("records")
            ]
            for evaluated in self.evaluated_sets
            if evaluated.name in closest
        }


def _class_column(condition: str) -> str:
    """Its heading in the table, where it must not clash with a measure's."""
    return f"class_{condition}"


def _sample(rows: pd.DataFrame) -> Sample:
    missing = rows["features"].iloc[0] is None
    features = None if missing else np.array(rows["features"].tolist(), np.float32)
    return Sample(rows.drop(columns="features"), features)
