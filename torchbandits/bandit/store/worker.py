"""What a worker brings to a store and keeps to itself: its maps, limits and random numbers."""

from collections.abc import Mapping
from typing import Any

from torchbandits.bandit.storage import files
from torchbandits.bandit.storage.saving import State, unpack_state

OWN_SETTINGS = (
    "floor",
    "max_pending",
    "expire_after",
    "expired_reward",
)  # no state depends on them


class Worker:
    """`maps` must be the store's. The `spares` are used once the store has maps of their names."""

    def __init__(self, state: State, maps: Any, spares: Mapping[str, Any] | None) -> None:
        if not isinstance(spares, Mapping | None):
            raise ValueError("spare_features must map names to torch modules")
        live = state.live
        self.settings, self.device = live.settings, live.features.device
        self.factory = live.make if live.settings.policy is None else None
        self.maps, self.spares = dict(maps.items()) if maps else {}, dict(spares or {})

    def open(self, snapshot: bytes, name: str) -> State:
        contents = files.from_bytes(snapshot, f"the snapshot in the store {name}")
        record, ours = contents.record, self.settings.record()
        for key, value in ours.items():
            if key not in OWN_SETTINGS and (theirs := record["settings"].get(key)) != value:
                raise ValueError(
                    f"the store {name} was made with {key}={theirs!r}, and this worker has "
                    f"{value!r}. To change it, make a new store and warm_start it from this one"
                )
        record["settings"] = ours
        families = {name.partition(".")[0] for name in record["own_maps"]} | {*record["own_maps"]}
        maps = self.maps | {name: each for name, each in self.spares.items() if name in families}
        try:
            return unpack_state(contents, maps or None, self.factory, self.device)
        except ValueError as error:
            raise ValueError(f"this worker does not match the store {name}: {error}") from error
