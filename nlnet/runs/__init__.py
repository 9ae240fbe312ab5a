"""Run directories: the config, metrics and checkpoints on disk. Nothing here imports Keras."""

from nlnet.runs.checkpoints import Checkpoint
from nlnet.runs.run import Run, RunMetadata

__all__ = ["Checkpoint", "Run", "RunMetadata"]
