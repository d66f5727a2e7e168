"""Users' tables, images and logs, as checked tensors."""

from torchbandits.data.csv_log import LogRow
from torchbandits.data.logs import Log, read_log

__all__ = ["Log", "LogRow", "read_log"]
