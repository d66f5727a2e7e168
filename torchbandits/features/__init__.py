"""Inputs to vectors: feature maps, and the bank that evaluates many at once."""

from torchbandits.features.bank import FeatureBank
from torchbandits.features.batches import kind_of
from torchbandits.features.compose import Chain, Concatenate, IfNumbers
from torchbandits.features.contexts import Contexts
from torchbandits.features.families import linear_maps, noise_maps, random_maps, with_defaults
from torchbandits.features.random import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.steps import Centre, Intercept, Numbers, Rescale, Standardise, UnitLength

__all__ = [
    "Centre",
    "Chain",
    "Concatenate",
    "Contexts",
    "FeatureBank",
    "IfNumbers",
    "Intercept",
    "Noise",
    "Numbers",
    "Project",
    "RandomFourier",
    "RandomReLU",
    "Rescale",
    "Standardise",
    "UnitLength",
    "kind_of",
    "linear_maps",
    "noise_maps",
    "random_maps",
    "with_defaults",
]
