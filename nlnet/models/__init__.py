"""The ResNet and U-Net families as functional Keras models, and tools for users' own models."""

from nlnet.models.builders import bnet, build_model, resnet, resolve, tsc_net, unet
from nlnet.models.counting import count_macs, count_parameters
from nlnet.models.custom.checks import check_network
from nlnet.models.custom.comparing import same_architecture
from nlnet.models.custom.context import add_context
from nlnet.models.custom.saving import load_network, save_network
from nlnet.models.structure import all_layers, named_weights

__all__ = [
    "add_context",
    "all_layers",
    "bnet",
    "build_model",
    "check_network",
    "count_macs",
    "count_parameters",
    "load_network",
    "named_weights",
    "resnet",
    "resolve",
    "same_architecture",
    "save_network",
    "tsc_net",
    "unet",
]
