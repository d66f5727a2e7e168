"""Layers of networks, padding, and the form in which a network is given a row."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from torchbandits import Bandit
from torchbandits.features import FeatureBank, Layer, layer_maps
from torchbandits.features.pipeline import Pipeline, Preparation

TEXTS = ["a b", "c d e f g a b", "g"]


class Tokens(nn.Module):
    """Pads its texts, and marks the padding as `marks` says."""

    def __init__(self, marks=None):
        super().__init__()
        self.marks, self.passes = marks, 0
        self.words = nn.Embedding(8, 4, padding_idx=0 if marks == "padding_idx" else None)
        self.mixed = Mixing()

    def forward(self, texts):
        self.passes += 1
        ids = [torch.tensor([ord(word[0]) % 7 + 1 for word in text.split()]) for text in texts]
        ids = pad_sequence(ids, batch_first=True)
        masks = {"attention_mask": (ids > 0).long(), "src_key_padding_mask": ids == 0}
        masks = {name: mask for name, mask in masks.items() if name == self.marks}
        return self.mixed(self.words(ids), **masks).mean(1)


class Mixing(nn.Module):
    def forward(self, x, **masks):
        return x + 1


class Function(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        return self.work(x)


@pytest.mark.parametrize("marks", ["attention_mask", "src_key_padding_mask", "padding_idx", None])
def test_a_mean_over_tokens_leaves_out_the_padding(marks):
    network = Tokens(marks)
    found = Layer(network, "mixed")(TEXTS)
    assert (network.passes == 1) == (marks is not None)
    torch.testing.assert_close(found, torch.cat([network([text]) for text in TEXTS]))


@pytest.mark.parametrize(
    ("module", "contexts"),
    [
        (Tokens(), TEXTS),
        (Function(lambda x: x - x.mean(0)), torch.eye(3) + 1),
        (nn.BatchNorm1d(3, track_running_stats=False), torch.eye(3) + 1),
        (nn.Softmax(0), torch.tensor([[1.0, 5, 9], [3, 0, 2]])),
    ],
)
def test_a_map_whose_features_depend_on_the_batch_is_refused_by_name(module, contexts):
    maps = {"fine": Function(lambda x: torch.ones(len(x), 2)), "mine": module}
    with pytest.raises(ValueError, match="feature map 'mine'"):
        FeatureBank(maps).fit(contexts)
    with pytest.raises(ValueError, match="feature map 'mine'"):
        Bandit([0, 1], maps, policy="uniform").choose(contexts[0])


def test_a_map_that_draws_random_numbers_is_not_taken_for_one():
    bank = FeatureBank({"random": Function(torch.randn_like)}).fit(torch.eye(3))
    assert bank.layout.columns == 3


def test_the_default_layers_are_the_activations_of_each_checkpoint():
    def network(depth):
        return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(2, 2), nn.ReLU())))

    assert list(layer_maps({"early": network(2), "late": network(1)})) == [
        *("early.1", "early.3", "late.1")
    ]
    deep = list(layer_maps(network(40)))
    assert (len(deep), deep[-1]) == (10, "79")


def test_a_network_reads_a_row_as_given_and_standardised_under_one_name():
    """Whichever form it was trained on, its features of that form are among the map's."""
    x = np.random.default_rng(0).normal(50, 10, (60, 3))
    table, network = pd.DataFrame(x), nn.Sequential(nn.Linear(3, 4), nn.Softplus())
    pipeline = Pipeline(layer_maps(network, [0, 1]), Preparation(True, False, False, False))
    pipeline.fit(table)
    forms = [torch.tensor(form).float() for form in ((x - x.mean(0)) / x.std(0), x)]
    expected = torch.cat([network(form) for form in forms], -1).detach() / 2**0.5
    assert pipeline.layout()[0].names == ("0", "1")
    torch.testing.assert_close(pipeline(table)[:, 8:], expected)
    np.testing.assert_allclose(pipeline.arrays(table.to_dict("records")), pipeline(table), 1e-4)


def test_a_network_reads_a_vector_once():
    pipeline = Pipeline({"mine": nn.Linear(3, 4)}, Preparation())
    pipeline.fit(x := torch.rand(20, 3))
    assert pipeline.layout()[0].columns == 4 + 1
    np.testing.assert_allclose(pipeline.arrays(x.numpy()), pipeline(x), atol=1e-5)
