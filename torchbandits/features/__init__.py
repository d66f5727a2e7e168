"""Inputs to vectors: feature maps, and the bank that evaluates many at once."""

from torchbandits.features.bank import FeatureBank
from torchbandits.features.batches import kind_of
from torchbandits.features.compose import Chain, Concatenate, IfNumbers
from torchbandits.features.contexts import Contexts
from torchbandits.features.described import describe
from torchbandits.features.families import (
    image_maps,
    linear_maps,
    noise_maps,
    random_maps,
    text_maps,
    with_defaults,
)
from torchbandits.features.image import ImageEmbedding
from torchbandits.features.learned import LearnedMap, perceptron
from torchbandits.features.network import Layer, layer_maps, load_weights
from torchbandits.features.pictures import Pixels
from torchbandits.features.random import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.steps import Centre, Intercept, Numbers, Rescale, Standardise, UnitLength
from torchbandits.features.text import TextEmbedding

__all__ = [
    "Centre",
    "Chain",
    "Concatenate",
    "Contexts",
    "FeatureBank",
    "IfNumbers",
    "ImageEmbedding",
    "Intercept",
    "Layer",
    "LearnedMap",
    "Noise",
    "Numbers",
    "Pixels",
    "Project",
    "RandomFourier",
    "RandomReLU",
    "Rescale",
    "Standardise",
    "TextEmbedding",
    "UnitLength",
    "describe",
    "image_maps",
    "kind_of",
    "layer_maps",
    "linear_maps",
    "load_weights",
    "noise_maps",
    "perceptron",
    "random_maps",
    "text_maps",
    "with_defaults",
]
