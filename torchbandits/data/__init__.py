"""Users' tables, images and logs, as checked tensors."""

from torchbandits.data.logs import Log, read_log

__all__ = ["Log", "read_log"]
