"""What a trained network answers with: a label or a mask, in memory, in files and in exports."""

from nlnet.config import Config, task_info
from nlnet.tasks.answers.base import Answers
from nlnet.tasks.answers.labels import LabelAnswers
from nlnet.tasks.answers.masks import MaskAnswers

__all__ = ["Answers", "create_answers"]

_BY_TARGET: dict[str, type[Answers]] = {"label": LabelAnswers, "mask": MaskAnswers}


def create_answers(config: Config, class_names: tuple[str, ...]) -> Answers:
    return _BY_TARGET[task_info(config).target](config, class_names)
