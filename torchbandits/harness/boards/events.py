"""A TensorBoard event file, written in the calling thread so that a full disk is reported."""

import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from torchbandits.harness.jobs.records import EVENTS


class EventFile:
    """Starts the folder's events afresh, also for a TensorBoard that is watching it."""

    def __init__(self, folder: Path) -> None:
        for old in folder.glob(f"{EVENTS}.*"):
            old.unlink()
        self.path = folder / f"{EVENTS}.{time.time():.6f}.{os.getpid()}"
        self._unwritten = io.BytesIO()
        self._add(file_version="brain.Event:2")
        self._add(step=0, session_log=SessionLog(status=SessionLog.START))

    def add_summary(self, summary: Summary, step: int = 0) -> None:
        self._add(summary=summary, step=step)

    def add_scalars(self, scalars: Mapping[str, float], step: int, wall_time: float) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._add(summary={"value": values}, step=step, wall_time=wall_time)

    def add_image(self, tag: str, picture: Image, step: int) -> None:
        png = io.BytesIO()
        picture.save(png, format="png", compress_level=3)
        width, height = picture.size
        image = Summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
        self.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def flush(self) -> None:
        with self.path.open("ab") as file:
            file.write(self._unwritten.getvalue())
        self._unwritten = io.BytesIO()

    def _add(self, **fields: Any) -> None:
        event = Event(**{"wall_time": time.time(), **fields})
        RecordWriter(self._unwritten).write(event.SerializeToString())
