"""What the measures of synthetic images mean."""

from hpc_retina.config.meanings import Meaning, Meanings

_LIKE_REAL = "The nearer to the value for real images, the better."
_KID = (
    "Kernel distance between synthetic and real images, on DINOv2's features. Blur and noise both "
    "raise it."
)

TRAINING: Meanings = {
    "kid": Meaning(_KID, "Lower is better, and real images score about 0."),
    "distance": Meaning(
        "Energy distance in colour and vessel pattern between samples and validation images.",
        "Lower is better, and real images score about 0.",
    ),
    "variety": Meaning(
        "How much the samples differ from one another, as a share of how much real images do.",
        "Near 1 is right. Under 0.5, the model has collapsed to a few images.",
    ),
    "generator_loss": Meaning(
        "How badly the samples fail to fool the discriminator.",
        "It should level off. A steady rise means that the discriminator is winning.",
    ),
    "discriminator_loss": Meaning(
        "How badly the discriminator tells samples from real images.",
        "It should level off. Near 0, the generator has little left to learn from.",
    ),
    "penalty": Meaning(
        "The squared gradient of the discriminator with respect to its input (R1 and R2).",
        "It should stay level. Spikes mean unstable training.",
    ),
    "reconstruction": Meaning(
        "The negative log-likelihood of an image after encoding and decoding, in nats.",
        "It should fall, and may be negative.",
    ),
    "kl": Meaning(
        "The information that an image's latent code holds, in nats.",
        "It should level off well above 0. At 0, the decoder ignores the code.",
    ),
}

ASSESSMENT: Meanings = {
    "kid": Meaning(_KID, "Lower is better, down to the value for real images, which is about 0."),
    "frechet_distance": Meaning(
        "The distance of FID, on DINOv2's features. Small samples inflate it.",
        "Lower is better, down to the value for real images.",
    ),
    "precision": Meaning(
        "Realism: the share of the set's images that lie near some real image.",
        "Higher is better, up to the value for real images.",
    ),
    "recall": Meaning(
        "Variety: the share of real images that lie near some image of the set.",
        "Higher is better, up to the value for real images.",
    ),
    "coverage": Meaning(
        "The share of real images that have one of the set's among their nearest neighbours. "
        "Unlike recall, outliers do not raise it.",
        "Higher is better, up to the value for real images.",
    ),
    "vessel_density": Meaning("The share of the field of view that is vessel.", _LIKE_REAL),
    "branch_length": Meaning(
        "The length of the connected vessels, in field widths. Vessel-like texture has little.",
        _LIKE_REAL,
    ),
    "branch_points": Meaning("The number of forks and crossings of vessels.", _LIKE_REAL),
    "vessel_calibre_fw": Meaning("The mean width of vessels, in field widths.", _LIKE_REAL),
    "vessel_tortuosity": Meaning("How much the vessels wind: 1 is straight.", _LIKE_REAL),
    "fractal_dimension": Meaning(
        "How fully the vessels fill the field: 1 is a line, and 2 an area.", _LIKE_REAL
    ),
    "*_similarity": Meaning(
        "The mean cosine between two images' red, green and blue values of the statistic.",
        "It is near 1 even for poor images, so only a value below that for real images says much.",
    ),
    "*_distance": Meaning(
        "The Wasserstein-1 distance between the two sets' values of the statistic, averaged over "
        "red, green and blue.",
        "Lower is better, down to the value for real images.",
    ),
}
