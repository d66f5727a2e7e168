import pytest
import torch

from torchbandits.features.maps.matching import Bilinear, Widths

WIDTHS = [
    Widths((3,), (3,), 3),
    Widths((), (5,), 0),
    Widths((4, 40), (7, 40), 40),
    Widths((2,), (50,), 0),
]


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(("personal", "by_entry"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("fitted", [False, True])
def test_the_kernel_and_a_product_with_the_keys_give_what_the_map_does(
    widths, personal, by_entry, fitted
):
    generator, split = torch.Generator().manual_seed(0), sum(widths.context)
    pairs = 1 + 3 * torch.randn(60, split + sum(widths.item), generator=generator)
    pairs[0] *= 20
    matching = Bilinear(widths, lambda: None, personal, by_entry, seed=0)
    if fitted:
        matching.fit(pairs[20:])
    pairs[:, :split] = pairs[1, :split].clone()
    features, theta = matching(pairs), torch.randn(matching.width, generator=generator)
    quick = matching.on_arrays(pairs)(pairs.numpy())
    assert quick == pytest.approx(features.numpy(), rel=1e-3, abs=1e-3)
    query = matching.query(matching.context(pairs[:1, :split])[0].numpy(), theta.numpy())
    scores = matching.item(pairs[:, split:]).numpy() @ query
    assert scores == pytest.approx((features @ theta).numpy(), rel=1e-3, abs=1e-2)
