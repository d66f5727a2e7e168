"""Maps of two arguments, through `Bandit`."""

import numpy as np
import pytest
import torch
from torch import nn

from torchbandits import Bandit
from torchbandits.features import ActionPart, Chain, ContextPart, Outer, Rescale, pair_maps
from torchbandits.features.fused import FusedMaps
from torchbandits.features.pipeline import Pipeline, Preparation

VECTORS = {"a": [1.0, 2.0], "b": [3.0, 4.0]}
ROWS = {"a": {"price": 1.0, "size": 5.0}, "b": {"price": 2.0}}


class Product(nn.Module):
    def forward(self, context, action):
        self.given = context.tolist(), action.tolist()
        return (context[:, :, None] * action[:, None, :]).flatten(1)


class Joined(nn.Module):
    def forward(self, x, scale=1):
        self.given = x.tolist()
        return x * scale


def test_two_arguments_get_the_pair_apart_and_one_gets_it_joined():
    maps = {"pair": Product(), "joined": Joined(), "chain": nn.Sequential(Product(), nn.Tanh())}
    Bandit(VECTORS, maps, arm_features=VECTORS).choose([7.0, 8.0, 9.0])
    assert maps["pair"].given == maps["chain"][0].given == ([[7, 8, 9]] * 2, [[1, 2], [3, 4]])
    assert maps["joined"].given == [[7, 8, 9, 1, 2], [7, 8, 9, 3, 4]]


def test_a_missing_context_is_a_single_one():
    product = Product()
    Bandit(VECTORS, {"pair": product}, arm_features=VECTORS).choose()
    assert product.given == ([[1], [1]], [[1, 2], [3, 4]])


def test_rows_are_split_by_column_and_keep_that_split_when_saved(tmp_path):
    maps = {"pair": Product()}
    bandit = Bandit(ROWS, maps, arm_features=ROWS, preparation={"standardise_inputs": False})
    bandit.choose({"age": 30.0})
    assert maps["pair"].given[0] == [[30, 0]] * 2  # the number, and its flag for gaps
    assert maps["pair"].given[1] == [[1, 5, 0, 0], [2, 0, 0, 1]]
    bandit.remove_arm("a")  # the only arm with a size
    bandit.save(tmp_path / "saved")
    Bandit.load(tmp_path / "saved", maps).choose({"age": 40.0})
    assert maps["pair"].given == ([[40, 0]], [[2, 0, 0, 1]])


def test_outer_multiplies_the_features_of_its_parts():
    maps = {"outer": Chain(Outer(ContextPart(), ActionPart()), joined := Joined())}
    Bandit(VECTORS, maps, arm_features=VECTORS).choose([1.0, 10.0])
    assert joined.given == [[1, 2, 10, 20], [3, 4, 30, 40]]


@pytest.mark.parametrize(
    ("module", "arm_features", "message"),
    [(Product(), None, "no actions here"), (Chain(Rescale(), Product()), VECTORS, "must start")],
)
def test_a_map_of_pairs_that_can_get_none_is_named(module, arm_features, message):
    with pytest.raises(ValueError, match=f"'mine': Product takes .*{message}"):
        Bandit(VECTORS, {"mine": module}, arm_features=arm_features).choose([1.0])


def test_the_defaults_learn_a_reward_that_is_a_product():
    random = np.random.default_rng(0)
    items, users = random.normal(size=(8, 5)), random.normal(size=(150, 5))
    bandit = Bandit(range(8), reward="real", arm_features=dict(enumerate(items)), sample=users)
    regrets = []
    for user in users:
        decision = bandit.choose(user)
        bandit.learn(decision.id, items[decision.arm] @ user)
        regrets.append((items @ user).max() - items[decision.arm] @ user)
    assert sum(q for name, q in bandit.weights().items() if name.startswith("pairs.")) > 0.5
    assert np.mean(regrets[-50:]) < 0.1 * (users @ items.T).max(1).mean()


def test_wide_inputs_give_products_of_bounded_width():
    arms = dict(enumerate(torch.eye(200)[:2]))
    bandit = Bandit(arms, pair_maps(), arm_features=arms)
    bandit.choose(torch.ones(300))
    assert bandit.policy.problem.layout.widths.tolist() == [1024, 256]


def test_the_quick_way_gives_the_same_features_of_pairs():
    maps, numbers = pair_maps() | {"mine": Product()}, torch.rand(20, 5)
    pipeline = Pipeline(maps, Preparation(), actions=2)
    pipeline.fit(numbers)
    quick = FusedMaps(pipeline.bank, (5,))(numbers.numpy())
    torch.testing.assert_close(torch.from_numpy(quick), pipeline(numbers))
