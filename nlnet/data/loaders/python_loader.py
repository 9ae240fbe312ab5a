"""Batches of any `Examples`, made by Python threads. Works without TensorFlow."""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from nlnet.config import Config
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.readers.arrays import ArrayExamples
from nlnet.data.resizing import resize_image, resize_mask
from nlnet.data.source import EvaluationBatch, Examples, Shard, Split
from nlnet.data.windows import crops_at_random, fixed_window, is_whole, random_window
from nlnet.support.extras import is_installed
from nlnet.support.threads import CORES, read_ahead

T = TypeVar("T")

_THREADS = min(CORES, 16)


class ExampleSplit(Split):
    def __init__(self, examples: Examples, config: Config, channels: int, cache: Cache) -> None:
        self._examples, self._config, self._cache = examples, config, cache
        self._size = config.data.image_size
        self._shape = (self._size, self._size, channels)
        self._has_masks = config.task == "segmentation"
        self._crops_at_random = crops_at_random(config)
        self._pool = ThreadPoolExecutor(_THREADS)
        self._checked = False

    def __len__(self) -> int:
        return len(self._examples)

    def check(self) -> None:
        if not self._checked:
            self._examples.check()
            self._checked = True

    def training_dataset(self, first_step: int, shard: Shard) -> Any:
        from nlnet.data.loaders.tf_loader import batches_from_python

        batch_at = self._training_batches(shard)
        return batches_from_python(batch_at, first_step, self._config, shard, self._shape[-1])

    def training_arrays(self, first_step: int, shard: Shard) -> Iterator[dict[str, np.ndarray]]:
        return read_ahead(self._training_batches(shard), itertools.count(first_step))

    def evaluation_batches(self, batch_size: int, shard: Shard) -> Iterator[EvaluationBatch]:
        self.check()
        mine, view = shard.part(len(self)), self._evaluation_view

        def load(index: int) -> tuple[Any, ...]:
            return self._cache.get(
                (id(self), "evaluation", index),
                lambda: (view(self._examples.image(index)), self._examples.target(index)),
            )

        def batch(start: int) -> EvaluationBatch:
            images, targets = zip(*self._map(load, mine[start : start + batch_size]), strict=True)
            truth = list(targets) if self._has_masks else [int(label) for label in targets]
            return EvaluationBatch.padded(np.stack(images), truth, batch_size)

        return read_ahead(batch, range(0, len(mine), batch_size))

    def _training_batches(self, shard: Shard) -> Callable[[int], dict[str, np.ndarray]]:
        self.check()
        sampler = Sampler(self._config.seed, len(self), self._config.train.batch_size)
        order = functools.lru_cache(1)(lambda epoch: sampler.order(epoch, len(self)))

        def batch_at(step: int) -> dict[str, np.ndarray]:
            epoch, step_in_epoch = divmod(step, sampler.steps)
            places = sampler.places(step_in_epoch, shard)
            noise, crop_noise = sampler.noise(epoch, places)
            images, labels = self._stack(order(epoch)[places % len(self)], crop_noise)
            return {"image": images, "label": labels, "noise": noise}

        return batch_at

    def _stack(self, indices: np.ndarray, crop_noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        examples, count = self._examples, len(indices)
        if (
            isinstance(examples, ArrayExamples)
            and not (self._has_masks or self._crops_at_random)
            and is_whole(examples.shape[0], examples.shape[1], self._config)
        ):
            return examples.take(indices)  # Small images are too quick to go one by one.
        images = np.empty((count, *self._shape), np.uint8)
        labels = np.empty(images.shape[:-1] if self._has_masks else count, np.int32)

        def fill(row: int) -> None:
            images[row], labels[row] = self._training_example(int(indices[row]), crop_noise[row])

        self._map(fill, range(count))
        return images, labels

    def _training_example(self, index: int, crop_noise: np.ndarray) -> tuple[np.ndarray, Any]:
        image, label = self._cache.get((id(self), index), lambda: self._before_chance(index))
        if self._crops_at_random:
            window = random_window(image.shape[0], image.shape[1], crop_noise, self._config)
            image = resize_image(window.of(image), self._size)
        return image, label

    def _before_chance(self, index: int) -> tuple[np.ndarray, Any]:
        """All the work on a training example that is the same in every epoch."""
        image, target = self._examples.image(index), self._examples.target(index)
        if self._crops_at_random:
            return image, target
        label = resize_mask(target, self._size) if self._has_masks else target
        return self._fixed_view(image), label

    def _fixed_view(self, image: np.ndarray) -> np.ndarray:
        window = fixed_window(image.shape[0], image.shape[1], self._config)
        return resize_image(window.of(image), self._size)

    @functools.cached_property
    def _evaluation_view(self) -> Callable[[np.ndarray], np.ndarray]:
        """TensorFlow's where it is installed, to agree with the SavedModel in every bit."""
        if not is_installed("tensorflow"):
            return self._fixed_view
        from nlnet.data.views import array_view

        return array_view(self._config, self._shape[-1])

    def _map(self, function: Callable[[int], T], numbers: range) -> list[T]:
        """One job for each thread, since a job costs more than a cached example."""
        length = -(-len(numbers) // _THREADS)
        parts = [numbers[start : start + length] for start in range(0, len(numbers), length)]
        results = self._pool.map(lambda part: [function(number) for number in part], parts)
        return list(itertools.chain.from_iterable(results))
