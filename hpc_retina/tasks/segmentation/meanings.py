"""What the scores of a segmenter, and the measures of its masks, mean."""

from hpc_retina.config.meanings import Meaning, Meanings

_DICE = "0 is no overlap and 1 is perfect. About 0.8 is good for vessels, and 0.6 for lesions."
_AUPR = "1 is best, and guessing scores the mask's share of the pixels."

SCORES: Meanings = {
    "dice": Meaning("The overlap of predicted and drawn masks, with all pixels pooled.", _DICE),
    "mean_dice": Meaning(
        "The mean of each image's own Dice.", "1 is best. Images with small masks pull it down."
    ),
    "centreline_dice": Meaning(
        "The overlap along the centrelines (clDice), so thin and thick vessels count alike.",
        "1 is best. It is below Dice where thin vessels are missed.",
    ),
    "sensitivity": Meaning(
        "The share of the drawn pixels that are found.",
        "1 is best. Marking everything scores 1 too, so read it with precision.",
    ),
    "precision": Meaning(
        "The share of the predicted pixels that were drawn.",
        "1 is best. Marking only the surest pixels raises it, so read it with sensitivity.",
    ),
    "auroc": Meaning(
        "The chance that a drawn pixel outscores another, at any threshold.",
        "0.5 is chance, and 1 is best. For small lesions it is always near 1, so read AUPR.",
    ),
    "aupr": Meaning("The area under the precision-recall curve, over all thresholds.", _AUPR),
}

TRAINING: Meanings = {
    "dice": Meaning("The overlap with the drawn masks, as a mean over the masks.", _DICE),
    "aupr": Meaning("The area under the precision-recall curve, as a mean over the masks.", _AUPR),
    "cross_entropy": Meaning(
        "The cross-entropy of each pixel of the training patches.", "It should fall towards 0."
    ),
    "dice_loss": Meaning(
        "1 less the soft Dice overlap on the training patches.", "It should fall from near 1."
    ),
    "dice_*": SCORES["dice"],
    "aupr_*": SCORES["aupr"],
    "threshold_*": Meaning(
        "The probability from which a pixel counts as inside this mask.",
        "Far from 0.5, the model is poorly calibrated, often from too little training.",
    ),
}

_WITHIN_STUDY = "Compare it within one study."
_FALSE_MARKS = "A healthy eye has no lesions, but a model marks a few even there."

IMAGE_MEASURES: Meanings = {
    "*vessel_density": Meaning(
        "The share of the field of view that is vessel.",
        "About 0.1 to 0.15 in a good photograph, and less in a poor one.",
    ),
    "*vessel_length_fw": Meaning(
        "The total length of the centrelines, in field widths.",
        "An image far below the others is usually a poor photograph.",
    ),
    "*branch_points": Meaning(
        "The number of forks and crossings.", f"It falls with image quality. {_WITHIN_STUDY}"
    ),
    "*vessel_calibre_fw": Meaning(
        "The mean width along the centrelines, in field widths.",
        "It depends on the camera's angle, so compare it within one camera.",
    ),
    "*vessel_calibre_dd": Meaning(
        "The mean width along the centrelines, in disc diameters.",
        f"It rises where thin vessels are missed. {_WITHIN_STUDY}",
    ),
    "*vessel_tortuosity": Meaning(
        "Arc length over chord length between branch points.", "1 is straight."
    ),
    "*fractal_dimension": Meaning(
        "How fully the centrelines fill the field.", "1 is a line, and 2 an area."
    ),
    "*largest_tree_share": Meaning(
        "The share of the length that is in the largest connected tree.",
        "1 is one unbroken tree. A low value means a broken segmentation.",
    ),
    "*disc_connected_share": Meaning(
        "The share of the length that is connected to the optic disc.",
        "It would be near 1 in a perfect segmentation.",
    ),
    "disc_x_fw": Meaning(
        "How far the disc lies to the right of the field's centre, in field widths.",
        "With the macula in the centre, it is about 0.3 in a right eye and -0.3 in a left one.",
    ),
    "disc_y_fw": Meaning(
        "How far the disc lies below the field's centre, in field widths.",
        "It is near 0 in an upright photograph.",
    ),
    "disc_diameter_fw": Meaning(
        "The diameter of a circle of the disc's area, in field widths.",
        "About 0.14 with a 45° camera.",
    ),
    "*_count": Meaning("The number of separate regions.", _FALSE_MARKS),
    "*_field_share": Meaning("The share of the field of view that is marked.", _FALSE_MARKS),
    "*_area_da": Meaning("The area that is marked, in disc areas.", "1 is as large as the disc."),
}
"""The columns of `images.csv`."""
