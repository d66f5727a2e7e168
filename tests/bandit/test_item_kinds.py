import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.bandit.shop import ITEMS, USERS, serve_slates, shop
from torchbandits import Bandit
from torchbandits.bandit.catalogue.encoding import Embedder
from torchbandits.kernels import use_kernels

TOPICS = ["cats", "trains", "bread"]
TITLES = {f"{topic}-{n}": f"{topic} volume {n}" for topic in TOPICS for n in range(15)}


class Encoder:
    """Stands in for a pretrained one, and counts what it is given."""

    def __init__(self):
        self.given = []

    def __call__(self, inputs):
        self.given += inputs
        if isinstance(inputs[0], str):
            return torch.tensor([[float(topic in text) for topic in TOPICS] for text in inputs])
        return torch.tensor([image.getpixel((0, 0)) for image in inputs]) / 255


@pytest.fixture
def encoder(monkeypatch):
    encoder = Encoder()
    for name in ("text_model", "image_model"):
        monkeypatch.setattr(Embedder, name, encoder)
    return encoder


CONTEXTS = {
    "text": lambda at: f"something on {TOPICS[at]}",
    "row": lambda at: {"likes": TOPICS[at], "hour": 9},
    "vector": lambda at: np.eye(5)[at],
}
ITEM_KINDS = {
    "text": lambda title: title,
    "row with text": lambda title: {"title": title, "pages": int(title.split()[-1])},
    "image": lambda title: Image.new("RGB", (2, 2), tuple(255 * (t in title) for t in TOPICS)),
}


@pytest.mark.parametrize(
    ("context", "item"),
    [("text", "text"), ("row", "text"), ("vector", "row with text"), ("text", "image")],
)
def test_any_kind_of_context_meets_any_kind_of_item(context, item, encoder, tmp_path):
    features = {name: ITEM_KINDS[item](title) for name, title in TITLES.items()}
    bandit, hits = Bandit(TITLES, arm_features=features, text="title"), []
    embedded = len(encoder.given)
    for turn in range(30):
        slate = bandit.choose_slate(CONTEXTS[context](turn % 3), 3)
        if turn == 20:
            bandit.save(tmp_path / "saved")
            bandit = Bandit.load(tmp_path / "saved")
        hits += [each.arm.startswith(TOPICS[turn % 3]) for each in slate]
        bandit.learn_batch([each.id for each in slate], hits[-3:])
    assert np.mean(hits[-27:]) > 0.85
    assert all(str(each).startswith("something") for each in encoder.given[embedded:])


@pytest.mark.parametrize("context", [{"hour": 9}, {"hour": 9, "title": "on cats"}, "on cats"])
def test_a_log_teaches_whether_or_not_its_contexts_have_the_items_text(context, encoder, tmp_path):
    rows = {name: ITEM_KINDS["row with text"](title) for name, title in TITLES.items()}
    keys, path = {"arm_features": rows, "text": "title"}, tmp_path / "log.csv"
    served = Bandit(rows, **keys, log=path)
    served.learn(served.choose(context).id, 1)
    (heir := Bandit(rows, **keys)).warm_start(path)
    assert heir.choose(context).scores == pytest.approx(served.choose(context).scores, abs=1e-3)


def test_a_text_is_matched_by_similarity_before_any_reward(encoder):
    titles = {f"{name}-{copy}": title for name, title in TITLES.items() for copy in range(4)}
    slates = [Bandit(titles, arm_features=titles).choose_slate(topic, 20) for topic in TOPICS]
    each = zip(TOPICS, slates, strict=True)
    assert np.mean([d.arm.startswith(topic) for topic, slate in each for d in slate]) > 0.6


def test_the_words_of_free_text_that_was_not_named_count():
    rows = {name: {"title": title, "pages": 9} for name, title in TITLES.items()}
    bandit = Bandit(rows, {"plain": nn.Identity()}, arm_features=rows, shortlist=32)
    liked = [name for name in rows if name.startswith(TOPICS[0])]
    bandit.warm_start([(None, name, name in liked) for name in rows if name != liked[0]] * 3)
    scores = bandit.predict([None]).iloc[0]
    assert scores[liked[0]] > scores.drop(liked).max()


@pytest.mark.slow
def test_a_taste_that_is_not_bilinear_is_learned_too():
    bandit, rewards = shop(ITEMS[:20, :1], reward="real"), []
    for user in np.concatenate([USERS[:, :1], USERS[:, 1:2]]):
        decision = bandit.choose(user)
        rewards.append(np.cos(3 * (ITEMS[decision.arm, 0] - user[0] ** 2)))
        bandit.learn(decision.id, rewards[-1])
    assert np.mean(rewards[-100:]) > 0.6  # the best single item earns 0.43


def test_torch_alone_scores_as_the_kernels_do():
    scores = []
    for enabled in (True, False):
        with use_kernels(enabled):
            bandit = shop(sample=USERS)
            for at in range(6):
                serve_slates(bandit, USERS[at : at + 1], size=1, available=[at])
            scores.append(bandit.choose(USERS[9]).scores)
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
