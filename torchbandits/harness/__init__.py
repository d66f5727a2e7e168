"""Hydra, Lightning and TensorBoard around the library.

`cli`, `report` and `rank` are the three commands, and `api` is `torchbandits.run`. A job goes from
`configs` through `building` to `job`, which plays it with a `recorder` under the `trainer`.
"""

from pathlib import Path


def config_path() -> str:
    """The packaged `conf` folder if there is one, else the checkout's."""
    package = Path(__file__).resolve().parents[1]
    packaged = package / "conf"
    return str(packaged if packaged.is_dir() else package.parent / "conf")
