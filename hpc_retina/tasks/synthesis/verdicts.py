"""A synthetic set's figures as sentences, each judged against the real-against-real floor."""

from collections.abc import Mapping
from typing import Any, Literal

from hpc_retina.tasks.synthesis.comparison import FLOOR

Judgement = Literal["passes", "differs", "partly", "fails", "missing"]


def screened_against(copies: Mapping[str, Any]) -> str:
    return "its training images" if copies["training_known"] else "the reference's train split"


def synthesis_verdicts(facts: Mapping[str, Any]) -> dict[str, list[tuple[Judgement, str]]]:
    floor = facts["figures"][FLOOR]
    return {
        name: [*_realism(figures, floor), _vessels(figures, floor), _copies(facts, name)]
        for name, figures in facts["figures"].items()
        if name != FLOOR
    }


def _realism(figures: Mapping[str, Any], floor: Mapping[str, Any]) -> list[tuple[Judgement, str]]:
    if "kid" not in figures:
        return [("missing", "KID, Fréchet distance, precision, recall and coverage need DINOv2.")]
    kid, coverage = figures["kid"]["value"], figures["coverage"]["value"]
    alike, usual = kid <= floor["kid"]["high"], floor["coverage"]["value"]
    return [
        (
            "passes" if alike else "differs",
            f"It {'cannot' if alike else 'can'} be told from real images: KID is {kid:.2f}, where "
            f"real against real reaches {floor['kid']['high']:.2f}.",
        ),
        (
            _by_share(coverage / usual if usual else 0),
            f"It covers {coverage:.0%} of the real images, where real ones cover {usual:.0%}.",
        ),
    ]


def _vessels(figures: Mapping[str, Any], floor: Mapping[str, Any]) -> tuple[Judgement, str]:
    ours, real = (side["branch_length"]["value"] for side in (figures, floor))
    if not real:
        return "missing", "No vessel tree shows in the real images at this size."
    text = f"Its connected vessels are {ours / real:.0%} as long as real ones."
    return _by_share(min(ours, real) / max(ours, real)), text


def _by_share(share: float) -> Judgement:
    return "passes" if share >= 0.85 else "partly" if share >= 0.5 else "fails"


def _copies(facts: Mapping[str, Any], name: str) -> tuple[Judgement, str]:
    if not (copies := facts["copies"].get(name)):
        return "missing", "It was not screened for copies: give its run with --runs."
    against = screened_against(copies)
    text = f"{copies['flagged']:,} of {facts['images'][name]:,} are near-copies of {against}"
    if copies["redrawn"]:
        text += f"; {copies['redrawn']:,} had been redrawn"
    if not (copies["flagged"] or copies["training_known"]):
        return "missing", f"{text}, but it may have been trained on other images: see --runs."
    judgement: Judgement = "fails" if copies["flagged"] else "passes"
    return judgement, f"{text}. This is evidence, and no guarantee."
