"""TensorBoard's event files, written without TensorFlow."""

import time

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nlnet.runs.metrics import Record


class EventFile:
    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.nlnet"
        # Makes TensorBoard forget the steps that an earlier start took after its last checkpoint.
        restart = Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._append(Event(file_version="brain.Event:2"), restart)

    def add(self, record: Record) -> None:
        values = [Summary.Value(tag=k, simple_value=v) for k, v in record.items() if k != "step"]
        self._append(Event(step=int(record["step"]), summary=Summary(value=values)))

    def _append(self, *events: Event) -> None:
        with self._path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())
