"""The size and cost of the network that a config would train."""

from nlnet import data, models
from nlnet.config import Config, image_size
from nlnet.errors import UserError
from nlnet.tasks import create_task, usual_classes


def describe(config: Config, classes: int | None) -> str:
    found, channels = data.describe(config)
    size, note = image_size(config), ""
    if config.model.file:
        model = models.load_network(config.model.file)
        if classes := classes or found:
            shape = create_task(config, classes).logits_shape
            models.check_network(model, (*size, channels), shape)
        else:
            raise UserError("Give data.path or --classes, so that model.file can be checked.")
    else:
        if not (classes := classes or found):
            classes, note = usual_classes(config), " (assumed; give data.path or --classes)"
        settings = Config(config.model.to_dict() | models.resolve(config.model))
        model = models.build_model(settings, classes, channels, pretrained=False)
    parameters, macs = models.count_parameters(model), models.count_macs(model, size, channels)
    normalization = sum(w.shape[0] for w in model.weights if w.name in ("gamma", "beta"))
    return (
        f"{model.name}: {size[0]}×{size[1]}×{channels} to {classes:,} classes{note}\n"
        f"parameters  {parameters:,} ({parameters - normalization:,} without batch normalisation)\n"
        f"MACs        {macs:,} ({macs / 1e9:.2f} G)"
    )
