"""A network or a pretrained encoder as feature maps: its inner layers, and trained weights."""

import math
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from torchbandits.checks import require_choice
from torchbandits.features.encoders import Pretrained, mean_of
from torchbandits.features.maps.compose import Chain, KernelMap
from torchbandits.features.maps.steps import Centre

MOST_DEFAULT_LAYERS = 13

Layers = Sequence[str | int]


class Activations(nn.Module):
    """Runs a network once, and returns `[batch, width]` for each of the named layers.

    A mean over tokens leaves out the padding, where the network marks it in a usual way. Texts
    that it pads in some other way are run one by one.
    """

    def __init__(self, network: nn.Module, layers: Sequence[str], pool: str) -> None:
        super().__init__()
        self.network, self.layers, self.pool = network, tuple(layers), pool
        self.reads = getattr(network, "reads", None)

    def forward(self, contexts: Any) -> dict[str, Tensor]:
        outputs, masks = self._run(contexts)
        of_tokens = [x for x in outputs.values() if x.ndim == 3 and self.pool == "mean"]
        is_texts = isinstance(contexts, list) and len(contexts) > 1 and isinstance(contexts[0], str)
        if is_texts and any(x.shape[:2] not in masks for x in of_tokens):
            alone = [self.forward([text]) for text in contexts]
            return {name: torch.cat([each[name] for each in alone]) for name in outputs}
        for name, x in outputs.items():
            is_pooled = self.pool == "mean" and x.ndim > 2
            outputs[name] = mean_of(x, masks.get(x.shape[:2])) if is_pooled else x.flatten(1)
        return outputs

    def _run(self, contexts: Any) -> tuple[dict[str, Tensor], dict[torch.Size, Tensor]]:
        """The layers' outputs, and by their shapes the masks of real tokens that were seen."""
        outputs: dict[str, Tensor] = {}
        masks: dict[torch.Size, Tensor] = {}
        layers = {name: self.network.get_submodule(name) for name in self.layers}
        hooks = [m.register_forward_hook(partial(_keep, outputs, n)) for n, m in layers.items()]
        # A matrix of floats holds no tokens, and hooks would slow its small networks.
        is_floats = isinstance(contexts, Tensor) and contexts.is_floating_point()
        if not (is_floats and contexts.ndim < 3):
            parts = (m for m in self.network.modules() if not isinstance(m, torch.jit.ScriptModule))
            watch = partial(_keep_mask, masks)
            hooks += [part.register_forward_pre_hook(watch, with_kwargs=True) for part in parts]
        try:
            self.network(contexts)
        finally:
            for hook in hooks:
                hook.remove()
        if idle := set(self.layers) - outputs.keys():
            raise ValueError(f"the network's forward pass does not use the layer {min(idle)!r}")
        return outputs, masks


def _keep(outputs: dict, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
    output = output if isinstance(output, Tensor) else output[0]
    output = output.to_padded_tensor(0) if output.is_nested else output
    outputs[name] = output.clone()  # the next layer may work in place


def _keep_mask(masks: dict, module: nn.Module, args: tuple, named: dict[str, Any]) -> None:
    """By the conventions of transformers, of `nn.Transformer` and of `nn.Embedding`."""
    named = {**args[0], **named} if args and isinstance(args[0], Mapping) else named
    padding = named.get("src_key_padding_mask", named.get("key_padding_mask"))
    mask = named.get("attention_mask") if padding is None else padding == 0
    if args and isinstance(module, nn.Embedding) and module.padding_idx is not None:
        mask = args[0] != module.padding_idx
    if isinstance(mask, Tensor) and mask.ndim == 2:
        masks.setdefault(mask.shape, mask)


class EncoderLayers(nn.Module):
    """The same for a pretrained encoder, whose layers are numbered, and through its cache."""

    batches_itself = opens_files = True

    def __init__(self, encoder: Pretrained, layers: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.layers, self.reads = encoder, tuple(layers), encoder.reads

    def forward(self, items: Sequence[Any]) -> dict[str, Tensor]:
        numbers = tuple(sorted(set(map(int, self.layers))))
        widths = [self.encoder.layer_widths[number] for number in numbers]
        parts = self.encoder(items, numbers).split(widths, -1)
        return dict(zip(map(str, numbers), parts, strict=True))


class Pick(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, activations: Mapping[str, Tensor]) -> Tensor:
        return activations[self.layer]


class Layer(Chain):
    """The output of the submodule `layer`, as `network.named_modules()` names it.

    `pool="mean"` averages `[batch, tokens, width]` over its tokens without the padding, and
    `[batch, channels, height, width]` over its pixels. `pool="flatten"` keeps every number. The
    layers of a `TextEmbedding` or an `ImageEmbedding` are numbered: n is the output of block n.
    """

    def __init__(self, network: nn.Module, layer: str | int, pool: str = "mean") -> None:
        super().__init__(_one_pass(network, [layer], pool), Pick(str(layer)))


def layer_maps(
    network: nn.Module | Mapping[str, nn.Module], layers: Layers | None = None, pool: str = "mean"
) -> dict[str, nn.Module]:
    """A `Layer` for each of `layers`, all from one pass through the network.

    None takes each block of an encoder, or a network's activations or else its blocks. A mapping
    of networks, such as checkpoints, gives maps named `NAME.LAYER`. An encoder's layers are
    centred, as its embedding is in `text_maps`.
    """
    if isinstance(network, Mapping):
        families = {name: layer_maps(each, layers, pool) for name, each in network.items()}
        return {f"{name}.{key}": m for name, maps in families.items() for key, m in maps.items()}
    shared = _one_pass(network, layers, pool)
    if isinstance(shared, EncoderLayers):
        return {n: KernelMap(shared, Pick(n), Centre(), kernel="embedding") for n in shared.layers}
    return {layer: Chain(shared, Pick(layer)) for layer in shared.layers}


def _one_pass(network: Any, layers: Layers | None, pool: str) -> Activations | EncoderLayers:
    if not isinstance(network, nn.Module):
        raise ValueError(f"a layer's network must be a torch module, not {network!r:.60}")
    is_encoder = isinstance(network, Pretrained)
    require_choice("pool", pool, ("mean",) if is_encoder else ("mean", "flatten"))
    if isinstance(network, Pretrained):
        known = list(map(str, range(len(network.layer_widths))))
    else:
        known = [name for name, _ in network.named_modules() if name]
    if layers is None:  # too many are thinned evenly, and the last one is kept
        found = known[1:] if is_encoder else _default_layers(network)
        layers = found[:: -max(math.ceil(len(found) / MOST_DEFAULT_LAYERS), 1)][::-1]
    if not (names := [str(layers)] if isinstance(layers, str | int) else list(map(str, layers))):
        raise ValueError("layers must name at least one submodule of the network")
    if unknown := [name for name in names if name not in known]:
        shown = ", ".join(known[:25]) + (", …" if len(known) > 25 else "")
        have = f"its layers are {shown}" if known else "it has no submodules"
        raise ValueError(f"the network has no layer {unknown[0]!r}; {have}")
    if isinstance(network, Pretrained):
        return EncoderLayers(network, names)
    return Activations(network, names, pool)


def _default_layers(network: nn.Module) -> list[str]:
    """The activations, or if there are none or some block has parts of its own, the blocks."""
    blocks = _blocks(network)
    activations = [name for name, block in blocks.items() if _is_activation(block)]
    weighted = [name for name, block in blocks.items() if list(block.parameters())]
    has_deep_blocks = any(list(blocks[name].children()) for name in weighted)
    return activations if activations and not has_deep_blocks else weighted or list(blocks)


def _blocks(network: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The children, with the members of a container in its place."""
    blocks: dict[str, nn.Module] = {}
    for name, child in network.named_children():
        is_container = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        blocks |= _blocks(child, f"{prefix}{name}.") if is_container else {prefix + name: child}
    return blocks


def _is_activation(module: nn.Module) -> bool:
    is_attention = isinstance(module, nn.MultiheadAttention)
    return type(module).__module__ == nn.ReLU.__module__ and not is_attention


def load_weights(module: nn.Module, path: str | Path, prefix: str | None = None) -> nn.Module:
    """Fill `module` from safetensors, a Lightning checkpoint or a saved `state_dict`.

    `prefix` is where the module sat in the saved model, such as "backbone."; it is needed only
    if several places fit. Nothing in the file is run.
    """
    path, wanted = Path(path).expanduser(), module.state_dict()
    saved = _read_weights(path)
    places = _places(wanted, saved) if prefix is None else [prefix and prefix.rstrip(".") + "."]
    if len(places) > 1:
        raise ValueError(
            f"{path.name} fits the module in several places: set prefix to one of {places}"
        )
    place = places[0] if places else ""
    for name, tensor in wanted.items():
        if not isinstance(found := saved.get(place + name), Tensor):
            raise ValueError(f"{path.name} has no {place + name!r}; it has {list(saved)[:4]}, …")
        if not _fits(found, tensor):
            shapes = f"{list(found.shape)} in {path.name}, and {list(tensor.shape)} in the module"
            raise ValueError(f"{name!r} has the shape {shapes}")
    module.load_state_dict({name: saved[place + name] for name in wanted})
    return module


def _read_weights(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of weights {path}")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return _flattened(saved.get("state_dict", saved))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path.name} is not plain tensors, and opening it could run code: "
            "save the weights alone, with safetensors.torch.save_model"
        ) from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, AttributeError, OSError):
        raise ValueError(f"{path.name} is neither a checkpoint nor a safetensors file") from None


def _flattened(saved: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A checkpoint may hold the weights in a dict of their own, such as "model"."""
    flat: dict[str, Any] = {}
    for key, value in saved.items():
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _places(wanted: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """The prefixes under which every wanted name is saved; those with the right shapes if any."""
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in saved if f".{key}".endswith(f".{first}")]
    named = [prefix for prefix in prefixes if all(prefix + name in saved for name in wanted)]
    fitting = [p for p in named if all(_fits(saved[p + n], t) for n, t in wanted.items())]
    return fitting or named[:1]


def _fits(saved: Tensor, own: Tensor) -> bool:
    return nn.parameter.is_lazy(own) or saved.shape == own.shape
