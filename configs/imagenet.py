"""The paper's ImageNet recipe.

Variants: resnet{18,34,50,101}[_nlpool|_nlconv|_both].
"""

from nlnet.config import Config, defaults, set_optimizer
from nlnet.config.fields import RESNETS
from nlnet.errors import UserError


def get_config(variant: str = "resnet50_both") -> Config:
    name, _, context = variant.partition("_")
    if name not in RESNETS or context not in ("", "nlpool", "nlconv", "both"):
        raise UserError(f"{variant!r} is none of resnet{{18,34,50,101}}[_nlpool|_nlconv|_both].")
    config = defaults("classification")

    config.model.name = name
    config.model.nlconv = context in ("nlconv", "both")
    config.model.nlpool = context in ("nlpool", "both")
    config.model.statistic = "std"
    config.model.window = 5
    config.model.mean = "centered"

    config.data.tfds_name = "imagenet2012"
    config.data.image_size = 224
    config.data.crop = "resized"
    config.data.min_crop_area = 0.08
    config.data.flip = True
    config.data.eval_crop = 0.875

    config.train.batch_size = 4096
    config.train.micro_batch_size = 128  # one of the paper's 32 replicas
    config.train.epochs = 100
    set_optimizer(config, "sgd", learning_rate=1.9, reference_batch_size=4096, weight_decay=1e-4)
    config.train.momentum = 0.9
    config.train.warmup_epochs = 5
    config.train.schedule = "step"
    config.train.decay_epochs = 30
    config.train.label_smoothing = 0.1
    return config
