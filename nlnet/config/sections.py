"""A config's `model`, `data`, `train` and `runtime` parts, which react to assignments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from nlnet.config.hints import find_field

# A value that suits one optimiser can ruin a run with another. `momentum` is not among them,
# because 0.9 is the usual value in all three of its meanings.
OPTIMIZER_FIELDS = ("learning_rate", "reference_batch_size", "weight_decay")
USUAL_RATES = {"sgd": 0.01, "adamw": 1e-3, "adadelta": 1.0}
USUAL_L2, USUAL_DECOUPLED_DECAY = 1e-4, 0.05


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The optimiser that a config was written for, and its values of OPTIMIZER_FIELDS."""

    optimizer: str
    values: Mapping[str, Any]
    assigned: frozenset[str] = frozenset()  # the fields that the user has set since

    def values_for(self, optimizer: str) -> dict[str, Any]:
        """Returns values that suit `optimizer`, for the fields that the user has not set."""
        values = dict(self.values)
        if optimizer != self.optimizer:
            if "learning_rate" not in self.assigned:
                values |= {"learning_rate": USUAL_RATES[optimizer], "reference_batch_size": 0}
            if values["weight_decay"] and "adamw" in (optimizer, self.optimizer):
                decoupled = optimizer == "adamw"
                values["weight_decay"] = USUAL_DECOUPLED_DECAY if decoupled else USUAL_L2
        return {name: value for name, value in values.items() if name not in self.assigned}


class Section(ConfigDict):
    """Refuses an unknown field with a hint, and keeps the rate in step with the optimiser."""

    _task = _name = ""
    _recipe: Recipe | None = None  # only `train` has one

    @classmethod
    def create(cls, task: str, name: str) -> "Section":
        section = cls(type_safe=False)
        section.__dict__.update(_task=task, _name=name)  # Plain assignment would make fields.
        return section

    def __setitem__(self, key: str, value: Any) -> None:
        if self._task and self.is_locked and key not in self:
            find_field(self._task, f"{self._name}.{key}")
        super().__setitem__(key, value)
        if self._recipe and key in OPTIMIZER_FIELDS:
            self._follow(dataclasses.replace(self._recipe, assigned=self._recipe.assigned | {key}))
        elif self._recipe and key == "optimizer":
            self._follow(self._recipe)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # ConfigDict's own drops the recipe from copies and pickles.
        self.__dict__["_fields"] = dict(state["_fields"])

    def _follow(self, recipe: Recipe) -> None:
        self.__dict__["_recipe"] = recipe
        if str(self.optimizer) in USUAL_RATES:  # The check refuses any other.
            for name, value in recipe.values_for(self.optimizer).items():
                super().__setitem__(name, value)
