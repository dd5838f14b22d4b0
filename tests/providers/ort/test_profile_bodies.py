"""The profile follows branches and loops on ONNX Runtime's real WebGPU plugin, which has no kernel for Sum or Celu."""

import numpy as np
import pytest
from onnx import parser

import gpuonnx
from tests.providers.ort.test_profile import copies, placements
from tests.runtime import test_control_flow as control
from tests.support.graphs import rand

# As in a merged decoder, both branches have the same node and tensor names.
MERGED = """
g (float[25] x, bool cached) => (float[25] y) {
    [before] a = Neg(x)
    [choose] picked = If(cached) <
        then_branch = t () => (float[25] out) { [one] b = Abs(a) [two] c = Celu(b) [three] out = Exp(c) },
        else_branch = e () => (float[25] out) { [one] b = Abs(a) [two] c = Celu(b) [three] out = Exp(c) }>
    [after] y = Sqrt(picked)
}"""
FOLDED = """
g (float[3] x, bool go) => (float[3] y) <bool yes = {1}, bool no = {0}> {
    [outer] picked = If(yes) <
        then_branch = t () => (float[3] out) {
            [first] a = Celu(x)
            [inner] b = If(no) <
                then_branch = tt () => (float[3] r) { [unused] r = Sin(a) },
                else_branch = te () => (float[3] r) { [exp] s = Exp(a) [tanh] r = Tanh(s) }>
            [open] out = If(go) <
                then_branch = ot () => (float[3] q) { [sum] q = Sum(a, b) },
                else_branch = oe () => (float[3] q) { [cos] q = Cos(b) }>
        },
        else_branch = e () => (float[3] out) { [other] out = Neg(x) }>
    [after] y = Abs(picked)
}"""


def model(text):
    return parser.parse_model(control.HEADER + text)


def names_in_a_diff(text, feeds):
    """Without the nodes that only gpuonnx's own unrolling of a loop has, such as its counter."""
    with gpuonnx.Session(model(text), "cpu") as session:
        return sorted(name for name in session.diff(feeds).table.node if not name.endswith(")"))


@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_the_branch_that_ran_has_rows_copies_and_lifetimes(webgpu, branch):
    with webgpu(model(MERGED)) as session:
        profile = session.profile({"x": rand(0, 25), "cached": np.array(branch == "then_branch")})
    path = f"choose/{branch}/"
    assert list(placements(profile).items()) == [
        ("before", "gpu"),
        (path + "one", "gpu"),
        (path + "two", "cpu"),
        (path + "three", "gpu"),
        ("choose", "host"),
        ("after", "gpu"),
    ]
    assert list(profile.partitions.nodes) == [2, 1, 2]
    assert set(profile.nodes.ran_as) == {""}
    assert "kernel not found in registries for Op type: Celu" in profile.fallbacks.reason[0]
    assert copies(profile) == [
        [path + "b", "download", 100, path + "two"],
        [path + "c", "upload", 100, path + "two"],
        ["x", "upload", 100, ""],
        ["y", "download", 100, ""],
    ]
    # The If keeps what its branch reads, and passes the branch's result on without a new buffer.
    assert set(profile.memory().alive("choose").tensor) == {"a", path + "out"}
    assert set(profile.memory().alive("after").tensor) == {path + "out", "y"}


def test_a_node_that_the_options_name_is_still_placed_by_them(webgpu):
    text = MERGED.replace("[three] out = Exp(c) },", "[last] out = Exp(c) },")
    with webgpu(model(text), provider_options={"forceCpuNodeNames": "one"}) as session:
        profile = session.profile({"x": rand(0, 25), "cached": np.array(False)})
    assert placements(profile)["choose/else_branch/one"] == "cpu"


def test_a_branch_on_the_cpu_is_charged_for_the_copies_at_its_border(webgpu):
    with webgpu(model(control.BRANCHES.replace("Mul(x, w)", "Sum(x, w)"))) as session:
        profile = session.profile(control.branch_feeds(-9))
    assert [row for row in copies(profile) if row[3]] == [
        ["choose/then_branch/out", "upload", 12, "choose/then_branch/scale"],
        ["x", "download", 12, "choose/then_branch/scale"],
    ]
    assert "does not record the copies into and out of a branch" in repr(profile)


def test_branches_that_onnxruntime_puts_in_place_of_their_if_keep_their_paths(webgpu):
    feeds = {"x": control.X, "go": np.array(True)}
    with webgpu(model(FOLDED)) as session:
        profile = session.profile(feeds)
    assert placements(profile) == {
        "outer/then_branch/first": "cpu",
        "outer/then_branch/inner/else_branch/exp": "gpu",
        "outer/then_branch/inner/else_branch/tanh": "gpu",
        "outer/then_branch/inner": "host",
        "outer/then_branch/open/then_branch/sum": "cpu",
        "outer/then_branch/open": "host",
        "outer": "host",
        "after": "gpu",
    }


@pytest.mark.parametrize("provider", ["ort:webgpu", "ort:cpu"])
@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (control.LOOP, control.loop_feeds(3)),
        (control.LOOP, control.loop_feeds(0)),
        (control.NESTED, {"x": control.X, "trips": np.array(3)}),
        (control.SCAN, {"start": rand(0, 2), "x": rand(1, 2, 3)}),
    ],
    ids=["loop", "no iteration", "if within a loop", "scan"],
)
def test_iterations_are_named_as_in_a_diff(webgpu, provider, text, feeds):
    with webgpu(model(text), provider=provider) as session:
        profile = session.profile(feeds)
    assert sorted(profile.nodes.node) == names_in_a_diff(text, feeds)
    assert provider != "ort:cpu" or (profile.transfers.empty and profile.nodes.cpu_ms.notna().all())


def test_a_loop_on_the_cpu_is_charged_for_each_iterations_copies(webgpu):
    with webgpu(model(control.NESTED)) as session:
        profile = session.profile({"x": control.X, "trips": np.array(2)})
    assert placements(profile)["outer/iteration 1/inner/then_branch/mul"] == "gpu"
    assert profile.fallbacks[["op_type", "copies"]].values.tolist()[0] == ["Loop", len(profile.transfers)]
    assert list(profile.transfers.direction).count("download") == 2


def test_a_branch_within_a_function_is_not_lost(webgpu):
    text = """g (float[4] x, bool go) => (float[4] y) { [call] y = local.F(x, go) }
    <domain: "local", opset_import: ["": 18]> F (p, c) => (r) { r = If(c) <
        then_branch = t () => (float[4] out) { q = Abs(p) s = Celu(q) out = Relu(s) },
        else_branch = e () => (float[4] out) { out = Neg(p) }> }"""
    with webgpu(model(text)) as session:
        profile = session.profile({"x": rand(0, 4), "go": np.array(True)})
    assert profile.fallbacks[["op_type", "copies"]].values.tolist() == [["Celu", 2]]
    assert profile.nodes.node.is_unique
