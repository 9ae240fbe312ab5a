"""A run's own process."""

import logging
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

from nlnet import runtime
from nlnet.studies.note import LOG
from nlnet.studies.study import Trial

# By default, either framework takes most of a GPU's memory as it starts.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

logger = logging.getLogger(__name__)


class Training:
    """Starts a trial. Its output goes to its log, and under its label to ours."""

    def __init__(self, trial: Trial, shares_machine: bool) -> None:
        self.trial, self.log, self.last_line = trial, trial.path / LOG, ""
        self._append(f"$ {shlex.join(trial.command)}\n")
        environment = runtime.child_environment() | {"PYTHONUNBUFFERED": "1"}
        self.process = subprocess.Popen(
            trial.command,
            env=environment | (_SHARING if shares_machine else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        reader = ThreadPoolExecutor(1)
        self.exit_status = reader.submit(self._follow)
        reader.shutdown(wait=False)

    def _follow(self) -> int:
        with self.process:
            for line in self.process.stdout or ():
                self._append(line)
                if line.strip():
                    self.last_line = line.strip()
                    logger.info("%s: %s", self.trial.label, line.rstrip())
        return self.process.returncode

    def _append(self, text: str) -> None:
        # Opened for each line, because a bucket shows only what was closed.
        with self.log.open("ab") as file:
            file.write(text.encode(errors="replace"))
