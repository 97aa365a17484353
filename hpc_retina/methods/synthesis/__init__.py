"""GANs and VAEs: models that draw photographs from noise."""
