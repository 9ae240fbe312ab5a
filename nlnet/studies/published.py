"""The papers' own figures, and the set-ups that they belong to."""

import functools
from typing import Any, NamedTuple

from nlnet.config import flatten, load
from nlnet.config.fields import RESNETS
from nlnet.config.presets import PRESETS
from nlnet.runs import Run
from nlnet.studies.results import Result


class Published(NamedTuple):
    score: float
    spread: float
    source: str


_TABLE2 = "Covell, Marwood and Baluja; their top-1 error, given here as accuracy"
_TABLE1 = (
    "Bruton and Wang, Table 1: the mean of each run's best mIoU. They average it over batches and "
    "do not give all their splits, so it is not comparable with the mIoU here"
)

# Error and half range in per cent: plain, NLPool, NLConv and both.
_IMAGENET = {
    "resnet18": ((30.18, 0.09), (28.81, 0.08), (29.04, 0.03), (28.66, 0.18)),
    "resnet34": ((26.42, 0.06), (25.59, 0.05), (25.81, 0.16), (25.43, 0.14)),
    "resnet50": ((23.52, 0.07), (23.12, 0.31), (22.45, 0.03), (22.38, 0.42)),
    "resnet101": ((21.44, 0.09), (20.99, 0.14), (21.46, 0.07), (21.30, 0.05)),
}
_ALL_CONVOLUTIONS = (22.37, 0.08)
_IMAGENET_SIZE = (1_281_167, 1000)

_NETWORKS = ("unet", "unet_dilation2", "unet_dilation3", "bnet", "tsc_net")
# mIoU and its ± in per cent, for those networks.
_SEGMENTATION = {
    "covid_ct": ((86, 0.8), (87, 0.7), (86, 0.5), (89, 0.2), (90, 0.01)),
    "inria": ((72, 1), (74, 0.3), (75, 0.4), (79, 0.2), (81, 0.01)),
    "landcoverai": ((45, 1), (49, 0.6), (50, 0.9), (50, 0.5), (53, 0.6)),
    "carla": ((73, 0.6), (71, 0.9), (70, 0.2), (76, 0.3), (76, 0.2)),
    "voc": ((48, 1), (49, 1), (50, 0.4), (44, 0.1), (50, 0.4)),
}
# Fewer training examples than this are a sample of the set.
_WHOLE_SET = {"covid_ct": 1000, "inria": 15_500, "landcoverai": 5000, "carla": 2500, "voc": 1464}

# A run may differ from the paper's config in these, and still be the paper's experiment.
_MAY_DIFFER = (
    "runtime.",
    "data.path",
    "train.accumulate",
    "train.eval_epochs",
    "train.micro_batch_size",
    "training examples",
)


def published(result: Result) -> Published | None:
    """Returns the paper's figure for this run's network, recipe and data, if it has one."""
    is_classifier = result.run.config.model.name in RESNETS
    if not (found := (_on_imagenet if is_classifier else _on_five_sets)(result.run)):
        return None
    setup, figure = found
    ours = {
        name: value for name, value in result.settings.items() if not name.startswith(_MAY_DIFFER)
    }
    return figure if all(setup[name] == value for name, value in ours.items()) else None


def _on_imagenet(run: Run) -> tuple[dict[str, Any], Published] | None:
    model = run.config.model
    if (run.metadata.train_examples, len(run.metadata.class_names)) != _IMAGENET_SIZE:
        return None
    column = model.nlpool + 2 * model.nlconv
    variant = model.name + ("", "_nlpool", "_nlconv", "_both")[column]
    setup = _config(f"imagenet:{variant}") | {"model.first_projection": True}
    error, spread = _IMAGENET[model.name][column]
    if variant == "resnet50_nlconv" and model.nlconv_convs == "all":
        setup, (error, spread) = setup | {"model.nlconv_convs": "all"}, _ALL_CONVOLUTIONS
    return setup, Published(1 - error / 100, spread / 100, _TABLE2)


def _on_five_sets(run: Run) -> tuple[dict[str, Any], Published] | None:
    name, source = run.config.model.name, run.config.data.source
    if source not in _SEGMENTATION or run.metadata.train_examples < _WHOLE_SET[source]:
        return None
    network = {f"model.{k}": value for k, value in PRESETS[name].items()}
    score, spread = _SEGMENTATION[source][_NETWORKS.index(name)]
    return _config(f"{source}:{name}") | network, Published(score / 100, spread / 100, _TABLE1)


@functools.cache
def _config(spec: str) -> dict[str, Any]:
    return flatten(load(spec))
