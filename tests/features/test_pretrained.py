"""These load real models from the Hugging Face hub."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer

from torchbandits import Bandit
from torchbandits.environments import Images, Table
from torchbandits.features import FeatureBank, ImageEmbedding, TextEmbedding, describe
from torchbandits.features.cache import EmbeddingCache

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
TEXTS = ["My card never came", "", "Why was I billed twice this month for the same thing?"]


def forbid_encoding(monkeypatch, encoder):
    monkeypatch.setattr(encoder, "encode", lambda *_: pytest.fail("the encoder ran"))


@pytest.mark.parametrize(
    ("name", "prefix"), [(MINILM, ""), pytest.param(E5, "query: ", marks=pytest.mark.slow)]
)
def test_a_padded_batch_gives_the_mean_of_each_texts_own_tokens(name, prefix):
    tokenizer, network = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    for text, found in zip(TEXTS, TextEmbedding(name).train()(TEXTS), strict=True):
        mean = network(**tokenizer(prefix + text, return_tensors="pt")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(found, mean / mean.norm(), atol=1e-4, rtol=0)


def test_the_cache_serves_the_same_weights_and_no_others(monkeypatch, tmp_path):
    first = TextEmbedding()
    expected = first(TEXTS)
    first.network.save(str(tmp_path / "copy"))
    again = TextEmbedding(MINILM)
    forbid_encoding(monkeypatch, again)
    assert again(TEXTS).equal(expected)
    torch.testing.assert_close(TextEmbedding(tmp_path / "copy")(TEXTS), expected)
    assert not TextEmbedding(prefix="Help! ")(TEXTS).allclose(expected)
    next(first.network.parameters()).neg_()
    assert not first(TEXTS).allclose(expected)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x01"])
def test_a_damaged_entry_is_not_used(damage):
    cache, keys = EmbeddingCache("encoder"), [b"a" * 32, b"b" * 32]
    cache.complete(keys, lambda keys: iter(torch.ones(len(keys), 3)))
    assert list(cache.read(keys)) == keys
    (shard,) = cache.folder.glob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    assert cache.read(keys) == {}


def test_parallel_jobs_compute_each_row_once():
    computed, keys = [], [bytes([n]) * 32 for n in range(50)]

    def compute(keys):
        computed.extend(keys)
        return iter(torch.rand(len(keys), 3))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: EmbeddingCache("e").complete(keys, compute), range(4)))
    assert computed == keys
    torch.testing.assert_close(found[0], found[3])


def test_descriptions_route_before_any_reward():
    bandit = Bandit(["billing", "lost_card", "transfers"], descriptions=True)
    texts = ["I lost my card", "How do I transfer money abroad?", "A question about my bill"]
    scores = [bandit.choose(text).probabilities for text in texts]
    assert [max(each, key=each.get) for each in scores] == ["lost_card", "transfers", "billing"]
    with pytest.raises(ValueError, match="describe_arms names 'loans'"):
        describe(FeatureBank({"text": TextEmbedding()}).fit(texts), ["a", "b"], {"loans": "…"})


def test_a_table_may_mix_text_numbers_and_categories(tmp_path):
    rows = ["question,amount,tier,team", f"{'very ' * 20_000}long,1,gold,rare", ",2,gold,cards"]
    rows += [f"my card {n},{n},{'gold' if n % 2 else 'basic'},cards" for n in range(8)]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    environment = Table(tmp_path / "rows.csv", "team", "question", describe_arms=True)
    names = environment.problem.layout.names
    assert {"text.all-MiniLM-L6-v2+columns", "text.all-MiniLM-L6-v2+described"} <= set(names)
    assert environment.columns.isfinite().all()
    assert "nearest_description_mistakes" in environment.facts()


@pytest.mark.slow
def test_a_folder_of_images_is_embedded_and_a_broken_one_is_named(tmp_path):
    for colour in "red", "blue":
        (tmp_path / "pictures" / colour).mkdir(parents=True)
        for size in 40, 60:
            Image.new("RGB", (size, 50), colour).save(tmp_path / f"pictures/{colour}/{size}.png")
    features = {"dino": ImageEmbedding("facebook/dinov2-small")}
    environment = Images(tmp_path / "pictures", features=features)
    columns, labels = environment.columns, environment.labels[environment.order[0]]
    nearest = (columns @ columns.T).fill_diagonal_(-1).argmax(-1)
    assert columns.shape == (4, 384 + 1)  # and the intercept
    assert labels[nearest].equal(labels)
    (tmp_path / "pictures/red/broken.png").write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=r"broken\.png"):
        Images(tmp_path / "pictures", features=features)


def test_a_missing_model_or_extra_says_what_to_do(monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match="its folder"):
        TextEmbedding(tmp_path / "nowhere")(TEXTS)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ImportError, match=r"torchbandits\[encoders\]"):
        TextEmbedding()(TEXTS)
