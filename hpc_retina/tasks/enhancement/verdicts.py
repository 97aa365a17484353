"""An enhancement's measures as sentences, each judged by its confidence interval."""

from collections.abc import Mapping
from typing import Any, Literal

from hpc_retina.report.wording import interval, number, title
from hpc_retina.tasks.enhancement.config import PASSTHROUGH_DB

Judgement = Literal["helps", "safe", "unclear", "harms"]
MIN_CONTRAST = 0.9
_HEADLINES = ("converted_ratio", "psnr", "ssim", "vessel_auroc", "dr_quadratic_kappa")


def digits(measure: str) -> int:
    return 1 if measure.endswith(("psnr", "_db")) else 2 if "_contrast_" in measure else 3


def enhancement_verdicts(measures: Mapping[str, Any]) -> list[tuple[Judgement, str]]:
    """Harms first."""
    found: list[tuple[Judgement, str]] = []
    for name, measure in measures.items():
        places, enhanced = digits(name), measure["enhanced"]
        count = f"{measure['images']:,} images"
        if name in _HEADLINES:
            gain = measure["gain_over_input"]
            before, classical = (number(measure[v]["value"], places) for v in ("input", "clahe"))
            text = (
                f"{title(name)} goes from {before} to {number(enhanced['value'], places)}, a "
                f"change of {interval(gain, places, '+')} over {count}; CLAHE gives {classical}."
            )
            found.append((_judge(gain, 0, "helps"), text))
        elif name == "passthrough_db":
            text = (
                f"Good photographs stay {interval(enhanced, places)} dB from their input, over "
                f"{count}; {PASSTHROUGH_DB} or more is nearly unchanged."
            )
            found.append((_judge(enhanced, PASSTHROUGH_DB, "safe"), text))
        elif name.endswith("_contrast_of_input"):
            kind = name.removesuffix("_contrast_of_input")
            text = f"{title(kind)} have {interval(enhanced, places)} times the input's contrast"
            if clean := measures.get(f"{kind}_contrast_of_reference"):
                text += f" and {number(clean['enhanced']['value'], places)} times the clean one's"
            found.append((_judge(enhanced, MIN_CONTRAST, "safe"), f"{text}, over {count}."))
    return sorted(found, key=lambda verdict: verdict[0] != "harms")


def _judge(estimate: Mapping[str, Any], bar: float, above: Judgement) -> Judgement:
    if estimate["low"] is None:
        return "unclear"
    return above if estimate["low"] > bar else "harms" if estimate["high"] < bar else "unclear"
