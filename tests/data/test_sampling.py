import hashlib

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from nlnet.data.loaders.sampling import Sampler
from nlnet.data.splitting import is_held_out


@given(st.integers(0, 2**31 - 1), st.integers(0, 10**9), st.integers(1, 3000))
def test_numpy_and_tensorflow_draw_the_same_permutation_and_noise(seed, epoch, count):
    sampler, tensor = Sampler(seed, count, 1), tf.constant(epoch, tf.int64)
    order = sampler.order(epoch, count)
    assert sorted(order) == list(range(count))
    np.testing.assert_array_equal(sampler.order(tensor, count, tf), order)
    ours, theirs = sampler.noise(epoch, order), sampler.noise(tensor, tf.constant(order), tf)
    np.testing.assert_array_equal(np.hstack(theirs), np.hstack(ours), strict=True)


def test_noise_and_order_are_uniform_and_independent_across_seeds_and_epochs():
    count, columns = 20_000, []
    for seed, epoch in [(0, 0), (0, 1), (1, 0)]:
        sampler = Sampler(seed, count, 1)
        columns += [*sampler.noise(epoch, np.arange(count)), sampler.order(epoch, count) / count]
    values = np.column_stack([*columns, np.arange(count) / count])
    assert 0 <= values.min() <= values.max() < 1
    assert np.abs(np.sort(values, axis=0) - values[:, -1:]).max() < 0.02
    assert np.abs(np.corrcoef(values.T) - np.eye(values.shape[1])).max() < 0.035


def test_the_held_out_share_is_fixed_by_the_names_sha256():
    keys = [f"é/{number}.jpg" for number in range(2000)]
    expected = [hashlib.sha256(key.encode()).hexdigest() < "4" for key in keys]
    assert [is_held_out(key, 0.25) for key in keys] == expected
    assert [is_held_out(key.replace("é", "e\u0301"), 0.25) for key in keys] == expected
