"""The textbook forms in PyTorch, channels last. pytorch_process.py runs them."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.inputs import LEARNING_RATE, FeatureMaps, StepInputs
from benchmarks.networks import NETWORKS
from benchmarks.runner import Implementation, Outputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True


def deviation(x: Tensor) -> Tensor:
    # Padded apart: with its own padding, the pool's CUDA gradient is wrong for channels last.
    # https://github.com/pytorch/pytorch/issues/188344
    wide = functional.pad(x, (2, 2, 2, 2)).float()
    inside = functional.avg_pool2d(torch.ones(1, 1, *x.shape[2:], device=DEVICE), 5, 1, 2)
    mean, mean_square = (functional.avg_pool2d(v, 5, 1) / inside for v in (wide, wide * wide))
    return ((mean_square - mean * mean).clamp(min=0) + 1e-6).sqrt().to(x.dtype)


class _PyTorchRun(Implementation):
    run_once: Callable[[], object]

    def run(self, times: int) -> None:
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        for _ in range(times):
            self.run_once()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            self.memory = torch.cuda.max_memory_allocated()


class Deviation(_PyTorchRun):
    def __init__(self, maps: FeatureMaps, compiled: bool) -> None:
        function = torch.compile(deviation) if compiled else deviation
        x, grad = (
            torch.tensor(image, device=DEVICE, dtype=getattr(torch, maps.dtype))
            .repeat(maps.shape[0], 1, 1, 1)
            .permute(0, 3, 1, 2)
            for image in maps.image_and_gradient()
        )
        x.requires_grad_()
        self.run_once = lambda: (result := function(x), *torch.autograd.grad(result, x, grad))
        self.outputs = Outputs(*(_to_numpy(t[-1].permute(1, 2, 0)) for t in self.run_once()))

    def first_run(self) -> Outputs:
        return self.outputs


class Step(_PyTorchRun):
    """The same loss and optimiser as the config's, without its augmentation."""

    def __init__(self, training: StepInputs, compiled: bool) -> None:
        config, layers = training.config, _Layers(training.weights)
        images, labels = (
            torch.tensor(training.batch[k], device=DEVICE) for k in ("image", "label")
        )
        mean, std = (
            255 * torch.tensor(values, device=DEVICE)
            for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        )

        def objective(images: Tensor, labels: Tensor) -> Tensor:
            x = ((images - mean) / std).permute(0, 3, 1, 2)
            mixed = training.precision != "float32"
            with torch.autocast(DEVICE, getattr(torch, training.precision), enabled=mixed):
                logits = NETWORKS[config.model.name](layers, x, x.shape[-1]).float()
            entropy = functional.cross_entropy(logits, labels.long())
            return entropy if labels.ndim == 1 else (entropy + _dice_loss(logits, labels)) / 2

        trainable = [weight for weight in layers.weights.values() if weight.requires_grad]
        optimizer = (
            torch.optim.SGD(trainable, LEARNING_RATE, momentum=0.9, fused=True)
            if config.train.optimizer == "sgd"
            else torch.optim.Adadelta(trainable, LEARNING_RATE)
        )
        function = torch.compile(objective) if compiled else objective

        def run_once() -> Tensor:
            optimizer.zero_grad()
            loss = function(images, labels)
            loss.backward()
            optimizer.step()
            return loss

        self.run_once = run_once
        self.outputs = Outputs(
            _to_numpy(run_once()), training.weight_update(layers.in_keras_layout())
        )

    def first_run(self) -> Outputs:
        return self.outputs


def _dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    truth = labels[:, None] == torch.arange(logits.shape[1], device=DEVICE)[:, None, None]
    probabilities, area = logits.softmax(1), truth.sum((2, 3))
    dice = 2 * (probabilities * truth).sum((2, 3)) / (area + probabilities.sum((2, 3)))
    return (((1 - dice) * (area > 0)).sum(1) / (area > 0).sum(1)).mean()


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


class _Layers:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = {}
        for path, array in weights.items():
            weight = torch.tensor(array, device=DEVICE)
            if weight.ndim == 4:
                weight = weight.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
            self.weights[path] = weight.requires_grad_("moving_" not in path)

    def in_keras_layout(self) -> dict[str, np.ndarray]:
        return {
            path: _to_numpy(weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight)
            for path, weight in self.weights.items()
        }

    def _get(self, name: str, *parts: str) -> list:
        return [self.weights.get(f"{name}/{part}") for part in parts]

    def has(self, name: str) -> bool:
        return f"{name}/kernel" in self.weights

    def conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel, bias = self._get(name, "kernel", "bias")
        return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

    def up_conv(self, x: Tensor, name: str) -> Tensor:
        return functional.conv_transpose2d(x, *self._get(name, "kernel", "bias"), stride=2)

    def norm(self, x: Tensor, name: str) -> Tensor:
        weights = self._get(name, "moving_mean", "moving_variance", "gamma", "beta")
        return functional.batch_norm(x, *weights, training=True)

    def prelu(self, x: Tensor, name: str) -> Tensor:
        return functional.prelu(x, *self._get(name, "alpha"))

    def relu(self, x: Tensor) -> Tensor:
        return functional.relu(x)

    def max_pool(self, x: Tensor, side: int) -> Tensor:
        return functional.max_pool2d(x, side, 2, side - 2)

    def deviation(self, x: Tensor) -> Tensor:
        return deviation(x)

    def head(self, x: Tensor, name: str) -> Tensor:
        kernel, bias = self._get(name, "kernel", "bias")
        return x.mean((2, 3)) @ kernel + bias

    def coordinates(self, x: Tensor) -> Tensor:
        batch, _, size, _ = x.shape
        across = (torch.arange(size, device=DEVICE) / size).expand(batch, 1, size, size)
        return torch.cat([x, across, across.mT], 1).contiguous(memory_format=torch.channels_last)

    def roll(self, x: Tensor, down: int, right: int) -> Tensor:
        return x.roll((down, right), (2, 3))

    def concatenate(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, 1)
