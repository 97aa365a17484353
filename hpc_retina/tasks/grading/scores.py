"""A grader's scores against labels: overall, for each class, and for referable DR."""

import json
from typing import Any

import pandas as pd

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import REFERABLE_GRADES, Agreement, Detection
from hpc_retina.metrics.leakage import SeenPatients
from hpc_retina.report.wording import interval, title
from hpc_retina.store.sets import unknown_patients_notes
from hpc_retina.store.tables import class_name
from hpc_retina.tasks.grading.comparable import PROBABILITY
from hpc_retina.tasks.grading.networks import Grader


class Scores:
    """Scores labelled `rows`, which have `id`, the patient columns, `label` and `p_<class>`.

    `metrics` is the content of metrics.json. Rows of patients that a model has seen are left out.
    """

    def __init__(self, model: Grader, rows: pd.DataFrame, seen: SeenPatients) -> None:
        scored = rows[~seen.among(rows)]
        patients = scored["patient"].nunique()
        notes = [
            f"Scored on {len(scored):,} labelled images of {patients:,} patients.",
            *seen.notes(rows),
            *unknown_patients_notes([scored]),
        ]
        pairs = zip(model.class_names, model.classes, strict=True)
        columns = {f"p_{name}": PROBABILITY + json.dumps(label) for name, label in pairs}
        self.rows = scored[["id", "patient", "label", *columns]].rename(columns=columns)
        """The scored images, as `compare` reads them."""
        self.detections: dict[str, Detection] = {}
        """Each class against the rest, and referable DR, by name."""
        self.metrics: dict[str, Any] = {
            "target": model.target,
            "images": len(scored),
            "patients": patients,
            "left_out": len(rows) - len(scored),
            "notes": notes,
            "scores": {},
        }
        if len(scored):
            self._score(model, scored)

    def _score(self, model: Grader, rows: pd.DataFrame) -> None:
        probabilities = rows[[f"p_{name}" for name in model.class_names]].to_numpy()
        agreement = Agreement(rows["label"].tolist(), probabilities, model.classes)
        names = {label: class_name(model.target, label) for label in agreement.classes}
        if unlearnt := [name for label, name in names.items() if label not in model.classes]:
            self.metrics["notes"].append(
                f"The grader never learnt {', '.join(unlearnt)}. Those images count as errors."
            )
        if len(set(agreement.predicted)) == 1 < len(set(agreement.truth)):
            self.metrics["notes"].append(
                "The grader predicts a single class for all of them, so its accuracy is only "
                "that class's share."
            )
        self.detections = {name: agreement.detection([label]) for label, name in names.items()}
        self.metrics |= {
            "scores": by_patient(rows["patient"], agreement.scores),
            "classes": list(names.values()),
            "confusion": agreement.confusion().tolist(),
            "by_class": {name: _figures(d, rows) for name, d in self.detections.items()},
        }
        if model.target == "dr_grade":
            self.detections["referable"] = agreement.detection(REFERABLE_GRADES)
            self.metrics["referable"] = _figures(self.detections["referable"], rows)

    def summary(self) -> list[str]:
        lines = [f"{title(name)}: {interval(e)}" for name, e in self.metrics["scores"].items()]
        if referable := self.metrics.get("referable"):
            lines.append(
                "Referable DR (grade 2 or more): "
                f"sensitivity {interval(referable['scores']['sensitivity'])}, "
                f"specificity {interval(referable['scores']['specificity'])}."
            )
        return [*self.metrics["notes"], *lines]


def _figures(detection: Detection, rows: pd.DataFrame) -> dict[str, Any]:
    scores = by_patient(rows["patient"], detection.scores)
    return {"images": int(detection.positive.sum()), "scores": scores}
