import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.estimators.lasso.reference import normal
from torchbandits.features import (
    Centre,
    Chain,
    Concatenate,
    FeatureBank,
    Layer,
    Project,
    RandomFourier,
    UnitLength,
    image_maps,
    layer_maps,
    load_weights,
    random_maps,
)

X = normal(50, 4).float()


class Calls(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.calls = work, 0

    def forward(self, x):
        self.calls += 1
        return self.work(x)


def by_map(bank, contexts):
    columns, layout = bank(contexts), bank.layout
    return {n: columns[:, i[i >= 0]] for n, i in zip(layout.names, layout.index, strict=True)}


def test_maps_of_unequal_width_keep_their_features_and_share_an_encoder():
    encoder = Calls(lambda x: 2 * x)
    maps = {"short": Chain(encoder, Project(2)), "long": Concatenate(encoder, nn.Identity())}
    bank = FeatureBank(maps | {"centred": Chain(encoder, Centre(), UnitLength())}, False).fit(X)
    encoder.calls = 0
    found = by_map(bank, X)
    assert encoder.calls == 1
    torch.testing.assert_close(found["long"], torch.cat([2 * X, X], -1))
    torch.testing.assert_close(found["centred"], nn.functional.normalize(X - X.mean(0)))
    assert not bank(X)[:, bank.layout.index[0, 2:]].any()


def test_a_step_takes_its_statistics_from_one_input_only():
    centre = Centre()
    FeatureBank({"plain": centre, "same": Chain(nn.Identity(), centre)}).fit(X)
    with pytest.raises(ValueError, match="'bent': one Centre follows different modules"):
        FeatureBank({"plain": centre, "bent": Chain(nn.Tanh(), centre)}).fit(X)


def test_fourier_features_approximate_the_gaussian_kernel():
    features = RandomFourier(20_000, 0.7)(X)
    kernel = (-((0.7 * torch.cdist(X, X)) ** 2) / 2).exp()
    torch.testing.assert_close(features @ features.T, kernel, atol=0.04, rtol=0)


def test_default_maps_ignore_the_units_and_bear_a_constant_column():
    x = torch.cat([X, torch.ones(50, 1)], -1)
    plain, moved = (FeatureBank(random_maps(16)).fit(each)(each) for each in (x, 1000 * x + 50))
    torch.testing.assert_close(plain, moved, atol=1e-3, rtol=0)


def test_layers_of_a_network_are_maps_and_run_in_eval_mode():
    network = nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(3, 2))
    bank = FeatureBank({"net": layer_maps(network, [0, 3])}, unit_length=False).train()
    found = by_map(bank, X)
    torch.testing.assert_close(found["net.0"], network[0](X))
    torch.testing.assert_close(found["net.3"], network[3](network[0](X).relu()))
    with pytest.raises(ValueError, match="no layer 'head'"):
        Layer(network, "head")


@pytest.mark.parametrize(
    "work",
    [lambda x: x.sum(), lambda x: x[:3], lambda x: x[:, 0], lambda x: x.log(), lambda x: x @ x],
)
def test_a_map_that_misbehaves_is_named(work):
    with pytest.raises(ValueError, match="feature map 'mine'"):
        FeatureBank({"fine": nn.Identity(), "mine": Calls(work)}).fit(X)


def test_an_identifier_adds_no_columns_and_a_gap_sets_a_flag():
    frame = pd.DataFrame({"id": [f"u{n}" for n in range(500)], "colour": ["red", "blue"] * 250})
    frame["size"] = [None, *range(499)]
    with pytest.warns(UserWarning, match="left out 'id'"):
        columns = FeatureBank({"all": nn.Identity()}, unit_length=False).fit(frame)(frame)
    assert columns.shape == (500, 4)
    assert columns[0].tolist() == [0, 1, 0, 1]


def test_weights_load_from_safetensors_and_a_wrong_shape_is_named(tmp_path):
    trained, path = nn.Linear(4, 3), tmp_path / "model.safetensors"
    save_file(trained.state_dict(prefix="body."), path)
    assert load_weights(nn.Linear(4, 3), path)(X).equal(trained(X))
    with pytest.raises(ValueError, match="'weight' has the shape"):
        load_weights(nn.Linear(4, 5), path)


def test_weights_are_found_within_a_checkpoints_own_dicts(tmp_path):
    trained, path = nn.Linear(4, 3), tmp_path / "model.pt"
    torch.save({"epoch": 3, "model_state_dict": trained.state_dict()}, path)
    assert load_weights(nn.Linear(4, 3), path)(X).equal(trained(X))


@pytest.mark.parametrize("batch", [pd.DataFrame({"x": []}), {"x": [1, 2]}], ids=["empty", "dict"])
def test_what_is_no_batch_is_refused(batch):
    with pytest.raises(ValueError, match="a batch of contexts must be a list"):
        FeatureBank({"all": nn.Identity()}).fit(batch)


def test_a_fit_that_fails_leaves_the_bank_as_it_was():
    table = pd.DataFrame({"x": [1.0, 2, 4, 8]})
    maps = {"centred": Centre(), "fussy": Calls(lambda x: x.view(len(x), 1))}
    before = (bank := FeatureBank(maps, unit_length=False).fit(table))(table)
    with pytest.raises(ValueError, match="feature map 'fussy'"):
        bank.fit(pd.DataFrame({"x": [5.0, 60, 7], "colour": list("aab")}))
    assert bank(table).equal(before)


def test_a_model_may_be_named_by_a_path(tmp_path):
    assert list(image_maps(tmp_path / "mine")) == ["mine"]
