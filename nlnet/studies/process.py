"""Runs one trial of a study in a process of its own."""

import logging
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from nlnet import runtime
from nlnet.runs import storage
from nlnet.studies.note import LOG
from nlnet.studies.study import Trial

# By default, either framework takes most of a GPU's memory as it starts.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_SECONDS_BETWEEN_UPLOADS = 30  # each append to a bucket uploads the whole log

logger = logging.getLogger(__name__)


class Training:
    """Starts a trial. Its output goes to its log, and under its label to ours."""

    def __init__(self, trial: Trial, shares_machine: bool) -> None:
        self.trial, self.log, self.last_line = trial, trial.path / LOG, ""
        self._append(f"$ {shlex.join(trial.command)}\n")
        variables = {"PYTHONUNBUFFERED": "1"} | (_SHARING if shares_machine else {})
        self.process = subprocess.Popen(
            trial.command,
            env={**runtime.child_environment(), **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        reader = ThreadPoolExecutor(1)
        self.exit_status = reader.submit(self._follow)
        reader.shutdown(wait=False)

    def _follow(self) -> int:
        interval = _SECONDS_BETWEEN_UPLOADS if storage.is_remote(self.log) else 0
        lines, written = [], time.monotonic()
        try:
            with self.process:
                for line in self.process.stdout or ():
                    lines.append(line)
                    if time.monotonic() - written >= interval:
                        self._append("".join(lines))
                        lines, written = [], time.monotonic()
                    if line.strip():
                        self.last_line = line.strip()
                        logger.info("%s: %s", self.trial.label, line.rstrip())
        finally:
            if lines:
                self._append("".join(lines))
        return self.process.returncode

    def _append(self, text: str) -> None:
        # Opened each time, because a bucket shows only what was closed.
        with self.log.open("ab") as file:
            file.write(text.encode(errors="replace"))
