"""A config's network in figures."""

from nlnet import data, models
from nlnet.config import Config
from nlnet.data.readers.generated import GENERATED

# The shipped configs' data sets, which need not be on this machine to size a network.
_KNOWN_CLASSES = {"cifar10": 10, "imagenet2012": 1000}
_USUAL_CLASSES = {"classification": 1000, "segmentation": 21}


def describe(config: Config, classes: int | None) -> str:
    channels, size = 3, config.data.image_size
    if config.data.path or config.data.source in GENERATED:
        source = data.open_source(config)
        classes, channels = classes or len(source.class_names), source.channels
    classes = (
        classes
        or config.data.get("num_classes")
        or _KNOWN_CLASSES.get(config.data.tfds_name, _USUAL_CLASSES[config.task])
    )
    model = models.build_model(config.model, classes, channels, pretrained=False)
    parameters, macs = models.count_parameters(model), models.count_macs(model, size)
    normalization = sum(w.shape[0] for w in model.weights if w.name in ("gamma", "beta"))
    return (
        f"{config.model.name}: {size}×{size}×{channels} to {classes:,} classes\n"
        f"parameters  {parameters:,} ({parameters - normalization:,} without batch normalisation)\n"
        f"MACs        {macs:,} ({macs / 1e9:.2f} G)"
    )
