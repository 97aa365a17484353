"""Names and numbers as every report and summary writes them."""

from collections.abc import Mapping

import numpy as np

from hpc_retina.metrics.bootstrap import Estimate

_WORDS = {
    "auroc": "AUROC",
    "aupr": "AUPR",
    "dice": "Dice",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "clahe": "CLAHE",
    "dr": "DR",
    "kid": "KID",
    "frechet": "Fréchet",
    "95": "95% interval",
    "kl": "KL",
    "f1": "F1",
    "db": "(dB)",
    "px": "(px)",
    "um": "(µm)",
    "mm3": "(mm³)",
    "fw": "(field widths)",
}


def title(name: str) -> str:
    """A measure's name as a heading: `centreline_dice` becomes "Centreline Dice"."""
    text = " ".join(_WORDS.get(word, word) for word in name.split("_")).replace("ms S", "MS-S")
    return text[0].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    """Such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def class_counts(counts: Mapping[str, int]) -> str:
    """Such as "12 good, 3 reject", or "870 of class 0, 80 of class 1" where classes are numbers."""
    return ", ".join(
        f"{count:,} {name}" if name[:1].isalpha() else f"{count:,} of class {name}"
        for name, count in counts.items()
    )


def number(value: float | None, digits: int = 3, sign: str = "") -> str:
    return "undefined" if value is None else f"{value:{sign}z.{digits}f}"


def significant(value: float, digits: int = 3) -> str:
    """So many significant digits, without an exponent. Large numbers are given whole."""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def interval(estimate: Estimate, digits: int = 3, sign: str = "") -> str:
    """An estimate as "value (low to high)"."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None:
        return number(value, digits, sign)
    return "{} ({} to {})".format(*(number(part, digits, sign) for part in (value, low, high)))
