"""What the measures of OCT layers mean."""

from hpc_retina.config.meanings import Meaning, Meanings

_WHOLE = "The whole of a healthy retina"
_ONE_SCANNER = "Scanners differ by tens of µm, so compare within one."
_QUADRANT = Meaning(
    "A quarter of the circle around the optic disc.",
    "A healthy nerve fibre layer is thicker above and below the disc than beside it.",
)
_OCTANT = Meaning(
    "A half of the superior or inferior quarter.", "Glaucoma often thins the temporal halves first."
)

THICKNESS: Meanings = {
    "centre": Meaning(
        "The mean thickness in the central millimetre, around the fovea.",
        f"{_WHOLE} has about 250 to 280 µm here. {_ONE_SCANNER}",
    ),
    "inner_*": Meaning(
        "The ETDRS ring from 1 to 3 mm across, by quadrant and as a whole.",
        f"{_WHOLE} is thickest here, at 300 to 350 µm.",
    ),
    "outer_*": Meaning(
        "The ETDRS ring from 3 to 6 mm across, by quadrant and as a whole.",
        f"{_WHOLE} has about 260 to 320 µm here, and most on the nasal side.",
    ),
    "volume_mm3": Meaning(
        "The layer's volume within the 6 mm grid.", f"{_WHOLE} has about 8 to 9 mm³."
    ),
    "whole_circle": Meaning(
        "The mean thickness along the circle around the optic disc.",
        "A healthy nerve fibre layer has about 100 µm on a circle of 3.5 mm.",
    ),
    **dict.fromkeys(("temporal", "superior", "nasal", "inferior"), _QUADRANT),
    **dict.fromkeys(("temporal_*", "nasal_*"), _OCTANT),
    "mean": Meaning(
        "The mean thickness of whatever was measured.",
        "It depends on where the scan lies, so compare only scans of one place.",
    ),
}

_UNSIGNED = "The mean distance from the labelled boundary."

ERRORS: Meanings = {
    "unsigned_px": Meaning(_UNSIGNED, "0 is best. Two graders differ by 1 to 2 px."),
    "unsigned_um": Meaning(_UNSIGNED, "0 is best. Two graders differ by about 4 to 8 µm."),
    "signed_*": Meaning(
        "The mean error with its sign. A positive one lies deeper than the label.",
        "Near 0, the lines have no bias.",
    ),
    "missed": Meaning("The share of labelled points that have no line.", "0 is best."),
    "within_95": Meaning(
        "The share of labelled points inside the model's own 95% interval.",
        "0.95 is right. Less means that the model is too sure of itself.",
    ),
    "dice": Meaning(
        "The overlap of a layer with the labelled one.",
        "1 is best. Thin layers score lower for the same error in pixels.",
    ),
}
