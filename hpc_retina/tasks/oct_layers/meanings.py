"""What the measures in the training of a layer model mean."""

from hpc_retina.config.meanings import Meaning, Meanings

TRAINING: Meanings = {
    "error_px": Meaning(
        "The mean distance from the drawn boundaries on validation scans, in pixels.",
        "Lower is better. Two graders differ by 1 to 2 px.",
    ),
    "loss": Meaning(
        "The cross-entropy of each boundary's row in the training crops.",
        "It should fall and level off.",
    ),
    "prior_residual_px": Meaning(
        "The part of the drawn boundaries that the shape prior cannot describe, in pixels.",
        "About 1 px or less is as fine as a grader draws.",
    ),
}
