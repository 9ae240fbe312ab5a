"""The one training loop, its engines, and evaluation.

Most modules here import Keras, so call `runtime.select` before importing them.
"""
