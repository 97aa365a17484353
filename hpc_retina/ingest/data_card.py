"""The data card in the export of a synthetic set. It names no path, patient or real image."""

from collections.abc import Mapping, Sequence
from typing import Any

DATA_CARD = "DATA_CARD.md"

_SCREEN_LIMITS = (
    "This is evidence and no guarantee. The screen does not find a copy of a small part of an eye, "
    "or of an eye too hazy to show vessels."
)


def data_card(origin: Mapping[str, Any], count: int, size: int, masks: Sequence[str]) -> str:
    """Markdown for `count` images of a set whose `synthetic_origin` is `origin`."""
    training = origin.get("training")
    sections = {
        "Contents": _contents(origin, count, size, masks),
        "Model": _model(origin["model"], training),
        "Near-copy screen": _screen(origin),
        "Warnings": _warnings(training),
    }
    parts = ["# Synthetic retinal photographs"]
    for heading, paragraphs in sections.items():
        parts += [f"## {heading}", *paragraphs]
    return "\n\n".join(parts) + "\n"


def _contents(origin: Mapping[str, Any], count: int, size: int, masks: Sequence[str]) -> list[str]:
    paragraphs = [
        f"{count:,} images of {size} px. **They are synthetic:** a model generated them with "
        "hpc-retina. They are for research, and not for diagnosis."
    ]
    if origin["condition"]:
        paragraphs.append(
            f"Each image's `{origin['condition']}` is the class that the model was asked for. "
            "Nobody has checked it."
        )
    if masks:
        paragraphs.append(f"`masks/` holds these masks: {', '.join(masks)}.")
    return paragraphs


def _model(identity: str, training: Mapping[str, Any] | None) -> list[str]:
    named = f"The model's checksum begins with {identity[:16]}."
    if not training:
        return [named, "How it was trained is not recorded. Generate a new set to record it."]
    amount = "The size of its train split is not recorded."
    if training["images"]:
        amount = (
            f"Its train split had {training['images']:,} images of {training['patients']:,} "
            "patients."
        )
    if training["fine_tuned"]:
        amount += " It was fine-tuned from another model, whose training data is not counted here."
    length = f"`train {training['method']}` made it, from {training['images_seen']:,} images seen."
    return [f"{length} {named}", amount]


def _screen(origin: Mapping[str, Any]) -> list[str]:
    if origin["screened"] is None:
        return ["**Whether it was screened is not recorded.** Treat it as patient data."]
    if not origin["screened"]:
        return [
            "**It was not screened,** so it may hold near-copies of patients' photographs. Treat "
            "it as patient data."
        ]
    poses = "shifted, mirrored or recoloured"
    if origin.get("screen_poses"):
        poses = f"turned, zoomed, {poses}"
    result = f"Every image passed a search for {poses} copies of the training images."
    if "redrawn" in origin:
        result += f" Images that were redrawn because they failed it: {origin['redrawn']:,}."
    return [result, _SCREEN_LIMITS]


def _warnings(training: Mapping[str, Any] | None) -> list[str]:
    if not training:
        return ["The warnings of its training are not recorded."]
    return list(training["warnings"]) or ["Its training gave no warning."]
