"""What the measures of a grader mean."""

from hpc_retina.config.meanings import Meaning, Meanings

SCORES: Meanings = {
    "accuracy": Meaning(
        "The share of images that are classed as their labels say.",
        "1 is best. Always giving the most common class scores that class's share.",
    ),
    "kappa": Meaning(
        "Cohen's kappa: agreement with the labels beyond chance.",
        "0 is chance, and 1 full agreement.",
    ),
    "quadratic_kappa": Meaning(
        "Kappa for ordered classes, in which a near miss costs less than a far one.",
        "0 is chance, and 1 full agreement.",
    ),
    "auroc": Meaning(
        "The chance that an image of a class outscores one of the rest. Overall, it is the mean "
        "over the classes.",
        "0.5 is chance, and 1 is best.",
    ),
    "sensitivity": Meaning(
        "The share of the class that is found.",
        "1 is best. Giving every image this class scores 1 too, so read it with specificity.",
    ),
    "specificity": Meaning(
        "The share of the other images that is not given this class.",
        "1 is best. Never giving this class scores 1 too, so read it with sensitivity.",
    ),
    "precision": Meaning(
        "The share of the images given this class that are labelled so.",
        "1 is best, and guessing scores the class's share of the images.",
    ),
    "f1": Meaning(
        "The harmonic mean of sensitivity and precision.",
        "1 is best, and it is low if either of them is.",
    ),
}

TRAINING: Meanings = {
    **SCORES,
    "loss": Meaning(
        "The cross-entropy of the labels, with the classes' weights.",
        "It should fall. Where it rises on validation images alone, the model is overfitting.",
    ),
    "classes_predicted": Meaning(
        "How many different classes the grader gave to the validation images.",
        "It should be all of them. 1 means that the grader has learnt nothing yet.",
    ),
}
