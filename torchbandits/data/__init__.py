"""Users' tables, images and logs, as checked tensors."""

from torchbandits.data.logs import Log, read_log
from torchbandits.data.own_log.format import LogRow

__all__ = ["Log", "LogRow", "read_log"]
