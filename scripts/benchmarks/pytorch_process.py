"""Runs PyTorch in a child process, which compiles in parallel and frees its memory at exit."""

import atexit
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.runner import Measurement, measure


class PyTorchProcess:
    def __init__(self, kind: str, inputs: Any, compiled: bool) -> None:
        self._pipe, child_pipe = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(child_pipe, kind, compiled)
        )
        self._process.start()
        atexit.register(self._process.kill)
        self._pipe.send(inputs)

    def is_ready(self) -> bool:
        return self._pipe.poll()

    def measure(self, rounds: int) -> Measurement | None:
        try:
            if not self.is_ready():
                return None
            self._pipe.recv()
            self._pipe.send(rounds)
            return self._pipe.recv()
        finally:
            self._process.kill()
            self._process.join()


def _serve(pipe: Connection, kind: str, compiled: bool) -> None:
    inputs = pipe.recv()
    import torch

    from benchmarks import pytorch_runs

    build = getattr(pytorch_runs, kind)
    implementation = build(inputs, compiled) if compiled else None  # eager: later, to save memory
    torch.cuda.empty_cache()
    pipe.send("ready")
    rounds = pipe.recv()
    pipe.send(*measure([implementation or build(inputs, compiled)], rounds))
