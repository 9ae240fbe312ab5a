"""The one training loop, its engines, and evaluation.

Import `nlnet.runtime.backend` and select a backend before the other modules, which import Keras.
"""
