"""Contexts to vectors: feature maps, and the pipeline that evaluates many at once."""

from torchbandits.features.bank import FeatureBank
from torchbandits.features.described import describe
from torchbandits.features.encoders.image import ImageEmbedding
from torchbandits.features.encoders.text import TextEmbedding
from torchbandits.features.inputs.batches import kind_of
from torchbandits.features.inputs.contexts import Contexts
from torchbandits.features.inputs.pictures import Pixels
from torchbandits.features.maps.compose import Chain, Concatenate, IfNumbers
from torchbandits.features.maps.distances import KernelMap, Ranks
from torchbandits.features.maps.families import (
    image_maps,
    kernel_maps,
    linear_maps,
    noise_maps,
    random_maps,
    text_maps,
    with_defaults,
)
from torchbandits.features.maps.learned import LearnedMap, perceptron
from torchbandits.features.maps.legendre import LegendreMap
from torchbandits.features.maps.network import Layer, layer_maps, load_weights
from torchbandits.features.maps.pairs import ActionPart, ContextPart, Outer, pair_maps
from torchbandits.features.maps.random import Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.maps.steps import (
    Centre,
    Intercept,
    Numbers,
    Rescale,
    Standardise,
    UnitLength,
)

__all__ = [
    "ActionPart",
    "Centre",
    "Chain",
    "Concatenate",
    "ContextPart",
    "Contexts",
    "FeatureBank",
    "IfNumbers",
    "ImageEmbedding",
    "Intercept",
    "KernelMap",
    "Layer",
    "LearnedMap",
    "LegendreMap",
    "Noise",
    "Numbers",
    "Outer",
    "Pixels",
    "Project",
    "RandomFourier",
    "RandomReLU",
    "Ranks",
    "Rescale",
    "Standardise",
    "TextEmbedding",
    "UnitLength",
    "describe",
    "image_maps",
    "kernel_maps",
    "kind_of",
    "layer_maps",
    "linear_maps",
    "load_weights",
    "noise_maps",
    "pair_maps",
    "perceptron",
    "random_maps",
    "text_maps",
    "with_defaults",
]
