"""A user's own network as feature maps: its inner layers, and its trained weights."""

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
from torchbandits.features.maps.compose import Chain


class Activations(nn.Module):
    """Runs a network once, and returns `[batch, width]` for each of the named layers."""

    def __init__(self, network: nn.Module, layers: Sequence[str], pool: str) -> None:
        super().__init__()
        require_choice("pool", pool, ("mean", "flatten"))
        known = [name for name, _ in network.named_modules() if name]
        if unknown := [layer for layer in layers if layer not in known]:
            shown = ", ".join(known[:20]) + (", …" if len(known) > 20 else "")
            raise ValueError(f"the network has no layer {unknown[0]!r}; its layers are {shown}")
        self.network, self.layers, self.pool = network, tuple(layers), pool
        self.reads = getattr(network, "reads", None)

    def forward(self, contexts: Any) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        hooks = [
            self.network.get_submodule(name).register_forward_hook(
                partial(self._keep, outputs, name)
            )
            for name in self.layers
        ]
        try:
            self.network(contexts)
        finally:
            for hook in hooks:
                hook.remove()
        if idle := set(self.layers) - outputs.keys():
            raise ValueError(f"the network's forward pass does not use the layer {min(idle)!r}")
        return outputs

    def _keep(self, outputs: dict, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        output = output if isinstance(output, Tensor) else output[0]
        if self.pool == "mean" and output.ndim > 2:
            output = output.mean(1) if output.ndim == 3 else output.flatten(2).mean(2)
        outputs[name] = output.flatten(1).clone()  # the next layer may work in place


class Pick(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, activations: Mapping[str, Tensor]) -> Tensor:
        return activations[self.layer]


class Layer(Chain):
    """The output of the submodule `layer`, as `network.named_modules()` names it.

    `pool="mean"` averages `[batch, tokens, width]` over its tokens, and `[batch, channels,
    height, width]` over its pixels. `pool="flatten"` keeps every number.
    """

    def __init__(self, network: nn.Module, layer: str | int, pool: str = "mean") -> None:
        super().__init__(Activations(network, [str(layer)], pool), Pick(str(layer)))


def layer_maps(
    network: nn.Module, layers: Sequence[str | int], pool: str = "mean"
) -> dict[str, nn.Module]:
    """A `Layer` for each of `layers`, all from one pass through the network."""
    activations = Activations(network, [str(layer) for layer in layers], pool)
    return {layer: Chain(activations, Pick(layer)) for layer in activations.layers}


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
        return dict(saved.get("state_dict", saved))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path.name} is not plain tensors, and opening it could run code: "
            "save the weights alone, with safetensors.torch.save_model"
        ) from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, AttributeError, OSError):
        raise ValueError(f"{path.name} is neither a checkpoint nor a safetensors file") from None


def _places(wanted: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """The prefixes under which every wanted name is saved; those with the right shapes if any."""
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in saved if f".{key}".endswith(f".{first}")]
    named = [prefix for prefix in prefixes if all(prefix + name in saved for name in wanted)]
    fitting = [p for p in named if all(_fits(saved[p + n], t) for n, t in wanted.items())]
    return fitting or named[:1]


def _fits(saved: Tensor, own: Tensor) -> bool:
    return nn.parameter.is_lazy(own) or saved.shape == own.shape
