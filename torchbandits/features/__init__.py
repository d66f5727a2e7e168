"""Contexts to vectors: feature maps, and the pipeline that evaluates many at once."""

from torchbandits.features.bank import FeatureBank, describe
from torchbandits.features.contexts import Contexts, kind_of
from torchbandits.features.encoders import ImageEmbedding, TextEmbedding
from torchbandits.features.maps.bases import LegendreMap, Noise, Project, RandomFourier, RandomReLU
from torchbandits.features.maps.compose import (
    ActionPart,
    Chain,
    Concatenate,
    ContextPart,
    IfNumbers,
    KernelMap,
    Outer,
)
from torchbandits.features.maps.families import (
    image_maps,
    kernel_maps,
    linear_maps,
    noise_maps,
    pair_maps,
    random_maps,
    text_maps,
    with_defaults,
)
from torchbandits.features.maps.learned import LearnedMap, perceptron
from torchbandits.features.maps.network import Layer, layer_maps, load_weights
from torchbandits.features.maps.steps import (
    Centre,
    Intercept,
    Numbers,
    Ranks,
    Rescale,
    Standardise,
    UnitLength,
)
from torchbandits.features.pictures import Pixels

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
