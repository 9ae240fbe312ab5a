"""What differs between TensorFlow and JAX."""

from nlnet.training.engines.base import Engine, Outcome, Trainer, create_engine
from nlnet.training.engines.evaluator import Evaluation, Evaluator

__all__ = ["Engine", "Evaluation", "Evaluator", "Outcome", "Trainer", "create_engine"]
