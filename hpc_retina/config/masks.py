"""The kinds of mask that a set of photographs can hold."""

import re
from collections.abc import Mapping
from typing import Any, Literal

MaskKind = Literal["vessels", "lesion", "disc", "field", "other"]
"""`disc` is the optic disc or its cup, and `field` is the camera's field of view."""

SECOND_OBSERVER = "second_"
"""The mask `second_vessels` is a second observer's drawing of `vessels`."""

_USUAL_NAMES: Mapping[MaskKind, str] = {
    "disc": r"dis[ck]|cup|papill|(^|_)(od|oc|onh)($|_)",
    "lesion": r"lesion|aneurysm|ha?emorrhag|exudat|cotton|drusen|neovasc|atroph|scar|"
    r"(^|_)(ma|he|ex|se|cws|irma)($|_)",
    "vessels": r"vessel|vascul|arter|vein|venul",
    "field": r"(^|_)(fov|field|roi)($|_)",
}


def kind_by_name(name: str) -> MaskKind:
    """The kind that a mask's name implies, such as `lesion` for `hard_exudates`, else `other`."""
    return next((kind for kind, usual in _USUAL_NAMES.items() if re.search(usual, name)), "other")


def mask_kinds(manifest: Mapping[str, Any]) -> dict[str, MaskKind]:
    """The kind of each drawn mask of a set, from the content of its `set.json`."""
    stated = manifest.get("mask_kinds", {})
    return {name: stated.get(name) or kind_by_name(name) for name in manifest["annotations"]}
