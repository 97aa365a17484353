"""What the losses of `vessel-gan` mean."""

from hpc_retina.config.meanings import Meaning, Meanings
from hpc_retina.tasks.synthesis import meanings

_FALLS = "It should fall, and then level off."


def _likelihood(subject: str) -> Meaning:
    return Meaning(f"The negative log-likelihood of {subject}, in nats.", _FALLS)


TRAINING: Meanings = {
    **meanings.TRAINING,
    "traits_loss": _likelihood("a real eye's traits, such as its colour and its disc's place"),
    "trunks_loss": _likelihood("the vessels that leave a real optic disc"),
    "growth_loss": _likelihood("each turn and fork of a real vessel"),
    "branches_loss": _likelihood("the direction, length and width of a real branch"),
    "lesions_loss": Meaning(
        "The negative log-likelihood of a real eye's lesions, in nats.",
        "It should fall. It is 0 without --condition dr_grade.",
    ),
    "background_loss": Meaning(
        "The squared error of the background that the VAE rebuilds.", _FALLS
    ),
    "l1_loss": Meaning("How far a painted patch's detail is from the real one's.", _FALLS),
    "texture_loss": Meaning(
        "How far the strength of ResNet-18's features in a painted patch is from the real one's.",
        _FALLS,
    ),
}
