"""A small ResNet with NLConv and NLPool on generated textures. Needs no download."""

from nlnet.config import Config, defaults, set_optimizer


def get_config() -> Config:
    config = defaults("classification")

    config.model.name = "resnet18"
    config.model.width = 8
    config.model.stem = "small"
    config.model.nlconv = True
    config.model.nlpool = True

    config.data.source = "textures"
    config.data.examples = 1024
    config.data.image_size = 32
    config.data.crop = "none"
    config.data.eval_crop = 1.0
    config.data.flip = False

    config.train.batch_size = 32
    config.train.epochs = 5
    set_optimizer(config, "sgd", learning_rate=0.05, weight_decay=5e-4)
    config.train.warmup_epochs = 0.5
    config.train.schedule = "cosine"
    config.train.nesterov = True
    config.train.log_steps = 8
    return config
