"""The process, set up once: the engine, its devices and the frameworks' settings.

Call `select` before any path is touched, since reading `gs://` can import TensorFlow and Keras,
and `start` before importing a module that needs Keras.
"""

from nlnet.runtime.environment import child_environment
from nlnet.runtime.startup import hold_no_device, own_process, prepare_tensorflow, select, start

__all__ = [
    "child_environment",
    "hold_no_device",
    "own_process",
    "prepare_tensorflow",
    "select",
    "start",
]
