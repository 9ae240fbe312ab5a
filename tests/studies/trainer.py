"""Stands in for `nlnet train`, whose start takes seconds. The folder's name says how to behave."""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
variant, study = folder.parent.name, folder.parent.parent
names = ("XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH")


def save_and_exit(number, frame):
    (folder / "saved").touch()
    sys.exit(128 + number)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    if not condition():
        sys.exit("Waited in vain.")


signal.signal(signal.SIGTERM, save_and_exit)
with (folder / "starts").open("a") as starts:
    print(json.dumps([os.environ.get(name) for name in names]), file=starts)
print("training", variant)
mended = (study / "mended").exists()
if variant == "failing" and not mended:
    sys.exit("nlnet train: It broke.")
if variant.startswith("paired"):
    wait_until(lambda: len(list(study.glob("paired*/*/starts"))) == 2)
if variant.startswith("signalling") and not mended:
    os.kill(os.getppid(), getattr(signal, variant.removeprefix("signalling_")))
    wait_until(lambda: False)
