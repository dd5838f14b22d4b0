import numpy as np
import pytest

import gpuonnx
from gpuonnx.testing import CheckFailed, check_kernel
from tests.support.shaders import shader, unary


def twice(body, reference=lambda x: 2 * x):
    return unary(shader(body), "Twice", "com.example", reference)


def failure(*arguments, **options):
    with pytest.raises(CheckFailed) as raised:
        check_kernel(*arguments, **options)
    return raised.value


def test_a_right_kernel_passes_with_its_attributes_and_named_sizes():
    seen = set()

    @gpuonnx.kernel("com.example", "Scale", reference=lambda x, s, by: x * s * by)
    def scale(ctx, x, s, by):
        seen.add((x.shape, s.shape))
        if not x.size:
            raise gpuonnx.Unsupported("nothing to scale")
        return ctx.op("Mul", ctx.op("Mul", x, s), by)

    summary = check_kernel(scale, lambda n: [(2, n), (n,)], attributes={"by": 0.5}, special=[np.nan])
    assert {((2, 0), (0,)), ((2, 65), (65,))} <= seen
    assert repr(summary) == f"Scale passes {len(seen) + 1} cases.\nSkipped 1 case: nothing to scale"


def test_the_smallest_failing_shape_is_reported():
    failed = failure(twice("if i < min(n, 40u) { y[i] = 2.0 * x[i]; }"), lambda n: [(n,)])
    assert failed.sizes == {"n": 41}
    assert "The smallest case found: n=41." in str(failed)
    assert failed.diff.trace.feeds["input0"].shape == (41,)


def test_a_special_value_is_found_and_isolated():
    sloppy = twice("if i < n { y[i] = 2.0 * clamp(x[i], -50.0, 1e30); }")
    failed = failure(sloppy)
    assert "rows=1, columns=1, -100.0 in input 0." in str(failed)
    assert "input0 = [-100.]" in str(failed)


def test_the_sanitizer_takes_part_and_a_standard_operator_needs_no_reference():
    assert "writes past the end" in str(failure(unary(shader("y[i] = -x[min(i, n - 1u)];"), "Neg")))


def test_an_exception_fails_the_check():
    kernel = gpuonnx.kernel("", "Neg")(lambda ctx, x: ctx.op("Neg", ctx.view(x, (-(-x.size // x.size) * x.size,))))
    failed = failure(kernel, lambda n: [(n,)])
    assert failed.sizes == {"n": 0}
    assert "ZeroDivisionError" in str(failed)


def test_a_kernel_that_nothing_could_check_does_not_pass():
    failed = failure(twice("if i < n { y[i] = x[i]; }", None), lambda: [(3,)], special=[])
    assert "No case of Twice could be checked: no reference" in str(failed)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((np.negative,), "not a Kernel"),
        ((twice(""), [(3,)]), "function of named"),
        ((twice(""), lambda n: (n,)), "list"),
    ],
)
def test_wrong_arguments(arguments, cause):
    with pytest.raises(gpuonnx.InputError, match=cause):
        check_kernel(*arguments)
