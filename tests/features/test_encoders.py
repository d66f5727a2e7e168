"""Encoders on tiny models of many architectures, which are built here with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import yaml
from PIL import Image

from torchbandits import Bandit
from torchbandits.features import FeatureBank, ImageEmbedding, Layer, TextEmbedding, layer_maps
from torchbandits.features.cache import cache_folder
from torchbandits.features.encoders import Pretrained
from torchbandits.harness.building import build_environment
from torchbandits.recipe import Recipe

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
PATCHES = TINY | {"image_size": 16, "patch_size": 4}
PIXELS = np.random.default_rng(0).integers(256, size=(2, 20, 24, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[1, :, :9])]
WORDS = ["[PAD]", "[UNK]", "query", "find", ":", "lost", "card", "bill"]
TEXTS = ["lost card", "bill"]


def saved(network, folder, processor="ViTImageProcessor", **options):
    options = options or {"size": {"height": 16, "width": 16}}
    network.eval().save_pretrained(folder)
    settings = json.dumps({"image_processor_type": processor, **options})
    (folder / "preprocessor_config.json").write_text(settings)
    return transformers.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")


def text_model(folder):
    """Its checkpoint has no pooler, which is then made at random on each load."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")
    wrapped.save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(WORDS), **TINY)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    return folder


def assert_vectors(folder, expected):
    for _load in range(2):
        encoder = ImageEmbedding(folder, cache=False)
        torch.testing.assert_close(encoder(PICTURES), expected)
    torch.testing.assert_close(encoder(PICTURES[1:]), expected[1:])


def test_a_vit_without_its_pooler_gives_the_class_token_and_its_bandit_loads(tmp_path):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES))
    inputs = saved(network, tmp_path)
    assert_vectors(tmp_path, network.vit(**inputs).last_hidden_state[:, 0])
    Bandit(["a", "b"], {"vit": ImageEmbedding(tmp_path)}, sample=PICTURES).save(tmp_path / "b")
    Bandit.load(tmp_path / "b", {"vit": ImageEmbedding(tmp_path)})


def test_a_pooler_that_was_saved_is_used(tmp_path):
    network = transformers.ViTModel(transformers.ViTConfig(**PATCHES))
    inputs = saved(network, tmp_path)
    assert_vectors(tmp_path, network(**inputs).pooler_output)


def test_a_checkpoint_that_lacks_a_layer_is_refused(tmp_path):
    saved(transformers.ViTModel(transformers.ViTConfig(**PATCHES)), tmp_path)
    transformers.ViTConfig(**PATCHES | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks weights that its vectors need, such as '.*\.1\."):
        ImageEmbedding(tmp_path)(PICTURES)


def test_a_masked_autoencoder_sees_every_patch(tmp_path):
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(**PATCHES))
    inputs = saved(network, tmp_path)
    network.config.mask_ratio = 0.0
    assert_vectors(tmp_path, network(**inputs).last_hidden_state[:, 0])


def test_any_other_model_that_draws_random_numbers_is_refused(tmp_path, monkeypatch):
    saved(transformers.ViTMAEModel(transformers.ViTMAEConfig(**PATCHES)), tmp_path)
    monkeypatch.setattr("torchbandits.features.encoders.MASKED_AUTOENCODER", None)
    with pytest.raises(ValueError, match="draws random numbers"):
        ImageEmbedding(tmp_path)(PICTURES)


def test_siglip2_gets_its_masks_and_shapes(tmp_path):
    text = TINY | {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Siglip2Config(text_config=text, vision_config=TINY | {"patch_size": 4})
    network = transformers.Siglip2Model(config)
    inputs = saved(network, tmp_path, "Siglip2ImageProcessor", patch_size=4, max_num_patches=17)
    assert not inputs.pixel_attention_mask.all()
    found = network.get_image_features(**inputs)  # a bare tensor before transformers 5
    assert_vectors(tmp_path, getattr(found, "pooler_output", found))


def test_segformer_gives_the_mean_of_its_pixels(tmp_path):
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, depths=[1], sr_ratios=[1], hidden_sizes=[8], num_attention_heads=[1]
    )
    network = transformers.SegformerModel(config)
    inputs = saved(network, tmp_path)
    assert_vectors(tmp_path, network(**inputs).last_hidden_state.mean((2, 3)))


def test_a_timm_model_names_the_package_that_it_needs(tmp_path):
    if transformers.utils.is_timm_available():
        pytest.skip("timm is installed")
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ImportError, match=r"^cannot load the model .*timm library[^\n]*$"):
        ImageEmbedding(tmp_path)(PICTURES)


def test_the_prefix_comes_from_the_models_config_or_from_the_name_of_its_snapshot(tmp_path):
    folder = text_model(tmp_path / "models--someone--e5-tiny/snapshots/0a1b")
    plain = TextEmbedding(folder, prefix="")
    torch.testing.assert_close(TextEmbedding(folder)(TEXTS), plain([f"query: {t}" for t in TEXTS]))
    plain.network.prompts = {"query": "find: "}
    plain.network.save(str(folder := tmp_path / "e5-prompted"))
    torch.testing.assert_close(TextEmbedding(folder)(TEXTS), plain([f"find: {t}" for t in TEXTS]))
    torch.testing.assert_close(TextEmbedding(folder, prefix="")(TEXTS), plain(TEXTS))
    assert not plain(TEXTS).allclose(plain([f"find: {t}" for t in TEXTS]))


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        (TextEmbedding, "sentence_transformers.SentenceTransformer.__init__"),
        (ImageEmbedding, "transformers.AutoModel.from_pretrained"),
    ],
)
def test_a_revision_reaches_the_hubs_client(kind, loader, monkeypatch):
    def refuse(*_, revision, **__):
        raise OSError(f"no {revision}")

    monkeypatch.setattr(loader, refuse)
    with pytest.raises(FileNotFoundError, match=r"at the revision 'v2'.*\(no v2\)"):
        _ = kind("someone/model", revision="v2").network


def test_the_layers_of_a_text_encoder_come_from_one_pass_and_then_from_the_cache(tmp_path):
    encoder, passes = TextEmbedding(text_model(tmp_path)), []
    maps, model = layer_maps(encoder, [1, 0]), transformers.AutoModel.from_pretrained(tmp_path)
    for text, found in zip(TEXTS, Layer(encoder, 1)(TEXTS), strict=True):
        ids = torch.tensor([[WORDS.index(word) for word in text.split()]])
        torch.testing.assert_close(found, model(ids).last_hidden_state[0].mean(0))
    encoder.network[0].auto_model.embeddings.register_forward_hook(lambda *_: passes.append(1))
    bank = FeatureBank(maps).fit(TEXTS)
    assert (bank.layout.names, bank(TEXTS).shape, len(passes)) == (("1", "0"), (2, 16), 1)
    assert not maps["0"](TEXTS).allclose(maps["1"](TEXTS))
    with pytest.raises(ValueError, match="no layer '2'; its layers are 0, 1"):
        layer_maps(encoder, [2])


def test_the_layers_of_an_image_encoder_may_differ_in_width(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1])
    inputs = saved(network := transformers.ResNetModel(config), tmp_path)
    states = network(**inputs, output_hidden_states=True).hidden_states
    maps = layer_maps(ImageEmbedding(tmp_path))
    assert list(maps) == ["1", "2"]
    for name, module in maps.items():
        torch.testing.assert_close(module(PICTURES), states[int(name)].mean((2, 3)))


def test_a_service_neither_hashes_its_encoder_nor_fills_the_cache(tmp_path, monkeypatch):
    bandit = Bandit(
        ["a", "b"], {"text": TextEmbedding(text_model(tmp_path))}, sample=TEXTS, policy="ucb"
    )
    files = set(cache_folder().rglob("*.safetensors"))
    assert files
    bandit.save(tmp_path / "saved")
    bandit = Bandit.load(tmp_path / "saved", {"text": TextEmbedding(tmp_path)})
    monkeypatch.setattr(Pretrained, "weights_digest", property(lambda _: pytest.fail("hashed")))
    for words in range(1, 20):
        decisions = bandit.choose_batch([text * words for text in ("lost ", "card ")])
        bandit.learn_batch([each.id for each in decisions], [0, 1])
    assert set(cache_folder().rglob("*.safetensors")) == files


def test_beside_a_gpu_an_encoder_follows_its_bandit_or_its_job(tmp_path, monkeypatch):
    folder, devices = text_model(tmp_path / "model"), []
    (tmp_path / "rows.csv").write_text("text,team\n" + "lost card,a\nbill,b\n" * 2)
    with monkeypatch.context() as gpu:
        for name, answer in {"is_available": True, "device_count": 1, "current_device": 0}.items():
            gpu.setattr(torch.cuda, name, lambda answer=answer: answer)
        gpu.setattr(
            TextEmbedding,
            "encode",
            lambda self, items: devices.append(self.device) or torch.eye(len(items), 2),
        )
        TextEmbedding(folder)(TEXTS[:1])
        assert set(devices) == {"cuda:0"}
        devices.clear()
        Bandit(["a", "b"], {"text": TextEmbedding(folder, cache=False)}).choose("bill")
        table = {"path": str(tmp_path / "rows.csv"), "label": "team", "text": "text"}
        encoder = {"_target_": "torchbandits.features.TextEmbedding", "cache": False}
        config = yaml.safe_load(Path(__file__).parents[2].joinpath("conf/config.yaml").read_bytes())
        config |= {
            "env": {"_target_": "torchbandits.environments.Table", **table},
            "policy": {"_target_": "torchbandits.policies.Uniform"},
            "features": {"text": encoder | {"model": str(folder)}},
        }
        build_environment(config | {"device": "cpu"}, Recipe())
        assert set(devices) == {"cpu"}
        Bandit(["a", "b"], {"text": TextEmbedding(folder, device="cuda:0")}).choose("bill")
        assert devices[-1] == "cuda:0"
