"""What the measures of an enhancer mean."""

from hpc_retina.config.meanings import Meaning, Meanings
from hpc_retina.tasks.enhancement.config import (
    MAX_FALSE_SPOT_SHARE,
    MEAN_GAIN_PASSTHROUGH_DB,
    PASSTHROUGH_DB,
    WANTED_GAIN_DB,
)
from hpc_retina.tasks.enhancement.verdicts import MAX_NEW_LESIONS, MIN_CONTRAST

_FEW_SPOTS = f"0 is best, and up to {MAX_FALSE_SPOT_SHARE:g} counts as safe."
_HELD_OUT = "under cataract and blink, which training never uses"
_UNLESS_CHANGED = (
    "Doing nothing scores 0. It is negative if good photographs come out under "
    f"{MEAN_GAIN_PASSTHROUGH_DB:g} dB from their input."
)
_FALLS = "It should fall and level off."
_ABOVE_INPUT = "It should not be below the input's."
_PASSTHROUGH = Meaning(
    "How little good photographs are changed: the PSNR between them and their enhanced versions.",
    f"Higher is better, and {PASSTHROUGH_DB:g} dB or more is nearly unchanged.",
)


def _gains(prefix: str, kind: str, fault: str) -> Meanings:
    """The two gains under one of the degradations of `degrade`."""
    subject = f"good photographs that were given {fault} (--kind {kind})"
    wanted = f"Doing nothing scores 0, and a good enhancer {WANTED_GAIN_DB[kind]:g} dB or more."
    return {
        f"{prefix}gain_db": Meaning(f"The PSNR gained on {subject}.", wanted),
        f"{prefix}ssim_gain": Meaning(
            f"The SSIM gained on {subject}.", "Doing nothing scores 0, and less means harm."
        ),
    }


TRAINING: Meanings = {
    "passthrough_db": _PASSTHROUGH,
    **_gains("", "standard", "uneven light, blur and spots"),
    **_gains("unseen_", "cataract", "a haze that training never uses"),
    **_gains("blink_", "blink", "an eyelid's shadow that training never uses"),
    **_gains("dim_", "dim", "too little light"),
    "false_red_spots": Meaning(
        "The share of degraded photographs that gain a red spot, like a haemorrhage.", _FEW_SPOTS
    ),
    "dim_redder_than_clean": Meaning(
        "The share of dimmed photographs that are redder than the clean one in some place, after "
        "enhancement and not before.",
        _FEW_SPOTS,
    ),
    "false_bright_spots": Meaning(
        "The share of degraded photographs that gain a bright spot, like an exudate.", _FEW_SPOTS
    ),
    "held_out_gain_db": Meaning(
        f"The mean PSNR gained {_HELD_OUT}.", "Doing nothing scores 0, and less means harm."
    ),
    "restoration_db": Meaning(f"The mean PSNR gained {_HELD_OUT}.", _UNLESS_CHANGED),
    "restoration_ssim": Meaning(f"The mean SSIM gained {_HELD_OUT}.", _UNLESS_CHANGED),
    "weakest_restoration": Meaning(
        "The least PSNR gain under the four degradations, as a share of the gain wanted for it.",
        "1 meets all four. It is negative if good photographs come out under "
        f"{PASSTHROUGH_DB:g} dB from their input, or if over {MAX_FALSE_SPOT_SHARE:.0%} of "
        "degraded ones gain a spot.",
    ),
    "critic_gap": Meaning(
        "The critic's estimate of the Wasserstein distance from enhanced to good photographs.",
        "It rises as the critic learns, and should then shrink towards 0.",
    ),
    "penalty": Meaning(
        "How far the critic's gradient is from a norm of 1.", "It should fall towards 0."
    ),
    "transport": Meaning(
        "How much poor photographs are changed.", "It rises from 0 and should level off."
    ),
    "colour": Meaning(
        "How much the mean colour of poor photographs is changed.", "0 is no change."
    ),
    "identity": Meaning("How much good photographs are changed.", "It should stay near 0."),
    "paired": Meaning(
        "The error left in good photographs that were degraded for training.", _FALLS
    ),
    "vessels": Meaning("The share of dark detail that those photographs still lack.", _FALLS),
    "redness": Meaning("The redness that those photographs gain.", "It should stay near 0."),
    "cycle": Meaning("The error after enhancing and degrading again, and the reverse.", _FALLS),
    "adversarial": Meaning(
        "How badly the two generators fail to fool their discriminators.",
        "It should level off. A steady rise means that the discriminators are winning.",
    ),
    "discriminator": Meaning(
        "How badly the discriminators tell changed photographs from real ones.",
        "It should level off. Near 0, the generators have little left to learn from.",
    ),
}

ASSESSMENT: Meanings = {
    "new_red_spots": Meaning(
        "The share of photographs that gain a red spot, which could pass for a haemorrhage.",
        _FEW_SPOTS,
    ),
    "redder_than_clean": Meaning(
        "The share of photographs with a place that is redder than in the clean photograph. It "
        "counts a faded optic disc too, so the input's share may be above 0.",
        _FEW_SPOTS,
    ),
    "new_bright_spots": Meaning(
        "The share of photographs that gain a bright spot, which could pass for an exudate.",
        _FEW_SPOTS,
    ),
    "new_*_per_image": Meaning(
        "The lesions that a segmenter finds only after enhancement, in each photograph.",
        f"0 is best, and up to {MAX_NEW_LESIONS:g} counts as safe.",
    ),
    "converted_ratio": Meaning(
        "The share of photographs labelled reject that the quality grader calls good.",
        "1 is best, but invented detail can please a grader, so read it beside the others.",
    ),
    "good_stays_good": Meaning(
        "The share of photographs labelled good that the quality grader calls good.", _ABOVE_INPUT
    ),
    "graded_good": Meaning(
        "The share of all photographs that the quality grader calls good.",
        "It should rise above the input's.",
    ),
    "graded_reject": Meaning(
        "The share of all photographs that the quality grader rejects.",
        "It should fall below the input's.",
    ),
    "passthrough_db": _PASSTHROUGH,
    "psnr": Meaning(
        "How near the pixels are to the clean photograph's, in dB.",
        "Higher is better: 6 dB more halves the error, and at 40 dB it can hardly be seen.",
    ),
    "whole_frame_psnr": Meaning(
        "PSNR with the black corners included, as most papers give it.",
        "The corners add about 1 dB.",
    ),
    "ssim": Meaning(
        "How alike the local structure is to the clean photograph's.", "1 is identical."
    ),
    "ms_ssim": Meaning("SSIM over several scales, so fine noise counts less.", "1 is identical."),
    "vessel_dice": Meaning(
        "The overlap of a segmenter's vessels with the drawn ones, or with those that it finds in "
        "the clean photograph.",
        f"1 is best. {_ABOVE_INPUT}",
    ),
    "centreline_dice": Meaning(
        "Vessel overlap along the centrelines, so thin and thick vessels count alike.",
        f"1 is best. {_ABOVE_INPUT}",
    ),
    "vessel_auroc": Meaning(
        "How well a ridge filter, which is not trained, finds the drawn vessels.",
        f"0.5 is chance, and 1 is best. {_ABOVE_INPUT}",
    ),
    "*_contrast_of_input": Meaning(
        "The contrast of the drawn lesions, as a multiple of their contrast in the input.",
        f"1 is unchanged. Under {MIN_CONTRAST:g}, lesions are fading.",
    ),
    "*_contrast_of_reference": Meaning(
        "The contrast of the drawn lesions, as a multiple of that in the clean photograph.",
        "1 is fully restored, and more is exaggerated.",
    ),
    "dr_accuracy": Meaning(
        "The share of photographs to which the DR grader gives the labelled grade.",
        f"1 is best. {_ABOVE_INPUT}",
    ),
    "dr_*kappa": Meaning(
        "The DR grader's agreement with the labels. The quadratic form counts a near miss less.",
        f"0 is chance, and 1 full agreement. {_ABOVE_INPUT}",
    ),
    "dr_auroc": Meaning(
        "How well the DR grader tells each grade from the rest.",
        f"0.5 is chance, and 1 is best. {_ABOVE_INPUT}",
    ),
    "referable_dr_auroc": Meaning(
        "How well the DR grader tells grades 2 and above from the rest.",
        f"0.5 is chance, and 1 is best. {_ABOVE_INPUT}",
    ),
    "healthy_called_diseased": Meaning(
        "The share of photographs without DR in which the DR grader finds some.",
        "A rise above the input's suggests invented lesions.",
    ),
}
