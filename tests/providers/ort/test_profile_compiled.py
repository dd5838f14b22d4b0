"""The profile on real providers that compile their partitions. Neither takes Det."""

import json

import numpy as np
import pytest

import gpuonnx
from tests.providers.ort.test_profile import placements
from tests.providers.ort.test_profile_bodies import model
from tests.support.graphs import rand
from tests.support.other_builds import python_with

pytestmark = pytest.mark.slow

SPLIT = """
g (float[1, 2, 8, 8] x) => (float[1, 2] y)
<float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] s = {1, 2}, float[2, 2] m = {1, 2, 3, 4}> {
    [conv] a = Conv(x, w)
    [norm] b = BatchNormalization(a, s, s, s, s)
    [relu] c = Relu(b)
    [det] d = Det(c)
    [squash] e = Tanh(d)
    f = MatMul(e, m)
    [last] y = Sigmoid(f)
}"""


def session_on(build, text):
    return gpuonnx.Session(model(text), f"ort:{build}", python=python_with(build))


@pytest.fixture(scope="module", params=["openvino", "qnn"])
def profile(request):
    with session_on(request.param, SPLIT) as session:
        return session.profile()


def test_each_compiled_partition_lists_the_models_nodes(profile):
    members = profile.nodes.groupby("partition").node.apply(list).tolist()
    assert members == [["conv", "relu"], ["det"], ["squash", "MatMul_5", "last"]]
    assert list(profile.partitions.placement) == ["gpu", "cpu", "gpu"]
    assert profile.nodes.query("placement == 'gpu'").groupby("ran_as").size().sort_values().tolist() == [2, 3]
    assert "before it makes partitions" in profile.nodes.set_index("node").reason["norm"]
    assert list(profile.fallbacks["first"]) == ["det"]
    assert list(profile.partitions.output_bytes.dropna()) == [2 * 8 * 8 * 4, 2 * 4]
    assert list(profile.partitions.call_ms > 0) == [True, False, True]
    assert "Partition 2 is compiled from 3 nodes, 'squash' to 'last'" in repr(profile)


def test_nothing_is_claimed_about_the_inside_of_a_partition(profile, tmp_path):
    assert profile.nodes.query("placement == 'gpu'")[["gpu_ms", "cpu_ms", "transfer_ms"]].isna().all(axis=None)
    assert profile.fallbacks[["copies", "bytes"]].isna().all(axis=None)
    assert "0 copies" not in repr(profile)
    assert "tells nothing of the time, memory or copies" in repr(profile)
    for method in (profile.memory, profile.policies, profile.plot_policies):
        with pytest.raises(gpuonnx.InputError, match="Memory is not known"):
            method()
    assert json.loads(json.dumps(profile.to_dict(), allow_nan=False))["memory"] is None
    profile.to_html(tmp_path / "profile.html")


def test_a_branch_that_qnn_leaves_to_the_cpu_is_followed_and_its_reason_given():
    text = """g (float[2, 2] x, bool go) => (float y) {
        [before] a = Neg(x)
        [choose] y = If(go) <
            then_branch = t () => (float out) { [one] b = Abs(a) [det] out = Det(b) },
            else_branch = e () => (float out) { [one] b = Exp(a) [det] out = Det(b) }>
    }"""
    with session_on("qnn", text) as session:
        profile = session.profile({"x": rand(0, 2, 2), "go": np.array(False)})
    assert list(placements(profile)) == ["before", "choose/else_branch/one", "choose/else_branch/det", "choose"]
    assert placements(profile)["before"] == "gpu"
    assert profile.nodes.set_index("node").reason["choose"].startswith("the provider says: ")
