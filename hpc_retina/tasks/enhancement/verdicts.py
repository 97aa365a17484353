"""An enhancement's measures as sentences, each judged by its interval and by its size."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

from hpc_retina.metrics.bootstrap import Estimate
from hpc_retina.report.wording import interval, number, title
from hpc_retina.tasks.enhancement.config import MAX_FALSE_SPOT_SHARE, PASSTHROUGH_DB

Judgement = Literal["helps", "safe", "unclear", "harms"]
Verdict = tuple[Judgement, str]

MIN_CONTRAST = 0.95
MAX_NEW_LESIONS = 0.5
"""Of each kind, for each photograph."""
MIN_EFFECTS = {
    "converted_ratio": 0.02,
    "graded_good": 0.02,
    "psnr": 0.2,
    "ssim": 0.005,
    "vessel_dice": 0.005,
    "centreline_dice": 0.005,
    "vessel_auroc": 0.005,
    "dr_quadratic_kappa": 0.02,
    "referable_dr_auroc": 0.01,
    "healthy_called_diseased": -0.02,
}
"""The smallest change that counts as help. It is negative where less is better."""


def digits(measure: str) -> int:
    """The decimal places that a measure is shown with."""
    if measure.endswith(("psnr", "_db")):
        return 1
    return 2 if "_contrast_" in measure or measure.endswith("_per_image") else 3


def enhancement_verdicts(measures: Mapping[str, Any]) -> list[Verdict]:
    """A verdict for each headline measure, with the harms first."""
    verdicts = [verdict for name in measures if (verdict := _verdict(name, measures))]
    return sorted(verdicts, key=lambda verdict: verdict[0] != "harms")


def grade_moves(rows: pd.DataFrame) -> list[str]:
    """How the quality grader's verdicts moved. This needs no labels."""
    if "graded_enhanced" not in rows:
        return []
    change = rows["graded_enhanced"] - rows["graded_input"]  # a lower code is a better quality
    return [
        f"The quality grader's verdict improved for {(change < 0).sum():,} images, stayed the same "
        f"for {(change == 0).sum():,} and worsened for {(change > 0).sum():,}."
    ]


def judge_change(change: Estimate, min_effect: float) -> Judgement:
    """`helps` and `harms` need an interval without zero and a change of `min_effect` or more.

    `safe` means that the interval rules out a harm of that size.
    """
    if change["value"] is None or change["low"] is None or change["high"] is None:
        return "unclear"
    effect = change["value"] / min_effect
    worst, best = sorted((change["low"] / min_effect, change["high"] / min_effect))
    if worst > 0 and effect >= 1:
        return "helps"
    if best < 0 and effect <= -1:
        return "harms"
    return "safe" if worst > -1 else "unclear"


def _verdict(name: str, measures: Mapping[str, Any]) -> Verdict | None:
    measure, places = measures[name], digits(name)
    enhanced, count = measure["enhanced"], f"{measure['images']:,} images"
    if name in MIN_EFFECTS:
        return judge_change(measure["gain_over_input"], MIN_EFFECTS[name]), _change(name, measure)
    if name == "passthrough_db":
        return _judge_level(enhanced, at_least=PASSTHROUGH_DB), (
            f"Good photographs stay {interval(enhanced, places)} dB from their input, over "
            f"{count}; {PASSTHROUGH_DB:g} or more is nearly unchanged."
        )
    if name.endswith("_contrast_of_input"):
        kind = name.removesuffix("_contrast_of_input")
        text = f"{title(kind)} have {interval(enhanced, places)} times the input's contrast"
        if clean := measures.get(f"{kind}_contrast_of_reference"):
            text += f" and {number(clean['enhanced']['value'], places)} times the clean one's"
        return _judge_level(enhanced, at_least=MIN_CONTRAST), f"{text}, over {count}."
    if name == "redder_than_clean":
        return _judge_redder(measure), (
            f"{_percent(enhanced)} of {count} have a place that is redder than in the clean "
            f"photograph. Before enhancement, {_percent(measure['input'])} had."
        )
    if name.startswith("new_"):
        return _false_lesions(name, measure, has_reference="psnr" in measures)
    return None


def _change(name: str, measure: Mapping[str, Any]) -> str:
    places = digits(name)

    def value(version: str) -> str:
        return number(measure.get(version, {}).get("value"), places)

    clean = f"; the clean photographs give {value('reference')}" if "reference" in measure else ""
    return (
        f"{title(name)} goes from {value('input')} to {value('enhanced')}, a change of "
        f"{interval(measure['gain_over_input'], places, '+')} over {measure['images']:,} images. "
        f"CLAHE gives {value('clahe')} and a flat field {value('flat_field')}{clean}."
    )


def _false_lesions(name: str, measure: Mapping[str, Any], has_reference: bool) -> Verdict:
    amount, count = interval(measure["enhanced"], digits(name)), f"{measure['images']:,} images"
    if name.endswith("_spots"):
        limit, colour = MAX_FALSE_SPOT_SHARE, name.split("_")[1]
        text = f"{_percent(measure['enhanced'])} of {count} gain a {colour} spot, by colour."
    else:
        limit, kind = MAX_NEW_LESIONS, name.removesuffix("_per_image").replace("_", " ")
        text = f"The lesion segmenter finds {amount} {kind} in each of {count}."
    judgement = _judge_level(measure["enhanced"], at_most=limit)
    if judgement == "harms" and not has_reference and name != "new_red_spots":
        return "unclear", f"{text} Without --reference, these may be real ones that now show."
    return judgement, text


def _percent(share: Estimate) -> str:
    """As in `2.3% (0.0 to 7.3)`."""
    value, low, high = share["value"], share["low"], share["high"]
    text = f"{value or 0:.1%}"
    return text if low is None or high is None else f"{text} ({100 * low:.1f} to {100 * high:.1f})"


def _judge_redder(measure: Mapping[str, Any]) -> Judgement:
    """An enhancer is not blamed for a share that the input has too."""
    judgement = _judge_level(measure["enhanced"], at_most=MAX_FALSE_SPOT_SHARE)
    change = judge_change(measure["gain_over_input"], -MAX_FALSE_SPOT_SHARE)
    return "unclear" if judgement == "harms" and change != "harms" else judgement


def _judge_level(
    estimate: Estimate, at_least: float = float("-inf"), at_most: float = float("inf")
) -> Judgement:
    low, high = estimate["low"], estimate["high"]
    if low is None or high is None:
        return "unclear"
    if high < at_least or low > at_most:
        return "harms"
    return "safe" if low >= at_least and high <= at_most else "unclear"
