"""The WebGPU plugin keeps float16 sums in float16, which is legal."""

import numpy as np

from tests.support.graphs import model_of, op, rand

F16 = np.float16


def test_a_long_sum_raises_no_alarm_alone_or_fused(webgpu):
    feeds = {"x": np.abs(rand(0, 1, 512, 4, 4, dtype=F16))}
    weights = {"w": rand(1, 256, 512, 3, 3, scale=0.02, dtype=F16), "gain": 1 + rand(2, 256, scale=0.1, dtype=F16)}
    weights |= {"zero": np.zeros(256, F16), "one": np.ones(256, F16)}
    nodes = [op("Conv", "x w", "sums"), op("BatchNormalization", "sums gain zero zero one", "y")]
    diff = webgpu(model_of(nodes, feeds, weights)).diff(feeds)
    assert diff.ok, diff
    assert diff.table.own_error[0] > 0.005
    assert "which is within its bound" in repr(diff)
