import pytest

from nlnet.config import load
from nlnet.training.schedule import Schedule, micro_batches

IMAGENET, EPOCH = 1_281_167, 312


@pytest.mark.parametrize(
    ("step", "rate"),
    [
        (0, 1.9 / (5 * EPOCH)),
        (5 * EPOCH // 2 - 1, 0.95),
        (5 * EPOCH - 1, 1.9),
        (5 * EPOCH, 1.9),
        (30 * EPOCH - 1, 1.9),
        (30 * EPOCH, 0.19),
        (60 * EPOCH - 1, 0.19),
        (60 * EPOCH, 0.019),
        (90 * EPOCH - 1, 0.019),
        (90 * EPOCH, 0.0019),
        (100 * EPOCH - 1, 0.0019),
    ],
)
def test_the_papers_rate_at_each_boundary(step, rate):
    schedule = Schedule(load("imagenet").train, IMAGENET)
    assert schedule.total_steps == 100 * EPOCH
    assert schedule.learning_rate(step) == pytest.approx(rate)


def test_the_papers_peak_scales_with_the_batch():
    schedule = Schedule(load("imagenet", {"train.batch_size": 256}).train, IMAGENET)
    assert schedule.learning_rate(10 * schedule.steps_per_epoch) == pytest.approx(1.9 / 16)


def test_cosine_falls_from_the_peak_to_zero():
    schedule = Schedule(load("cifar10", {"train.steps": 110}).train, 1280)
    rates = [schedule.learning_rate(step) for step in (4, 10, 60, 110)]
    assert rates == pytest.approx([0.1, 0.2, 0.1, 0])


def test_records_fall_on_every_log_checkpoint_evaluation_and_the_end():
    lengths = {"train.steps": 23, "train.log_steps": 8, "train.checkpoint_steps": 15}
    schedule = Schedule(load("cifar10", lengths).train, 1280)
    steps = sorted({schedule.next_record(step) for step in range(23)})
    assert steps == [8, 10, 15, 16, 20, 23]
    assert [step for step in steps if schedule.saves_at(step)] == [10, 15, 20, 23]
    assert [step for step in steps if schedule.evaluates_at(step)] == [10, 20, 23]


@pytest.mark.parametrize("devices", [1, 4, 8, 16, 32])
def test_imagenet_keeps_the_papers_groups_of_128(devices):
    train = load("imagenet").train
    assert (train.batch_size, devices * micro_batches(train, devices)) == (4096, 32)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"accumulate": 32}, 32),
        ({"accumulate": 64}, 64),
        ({"batch_size": 8}, 1),
        ({"batch_size": 300}, 3),
        ({"sync_batch_norm": True}, 1),
    ],
)
def test_micro_batches_on_one_device(overrides, expected):
    assert micro_batches(load("imagenet", {"train": overrides}).train, 1) == expected
