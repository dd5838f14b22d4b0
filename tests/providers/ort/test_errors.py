"""onnxruntime's errors as Windows words them. `.ci/windows` meets the real ones."""

import pytest

from gpuonnx.fixes.repro.oracle import is_same_failure
from gpuonnx.providers.ort_errors import ort_failure


def directml_error(ending, thread="128"):
    return ort_failure(
        "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Exception during initialization: "
        r"E:\_work\1\s\onnxruntime\core\providers\dml\DmlExecutionProvider\src\AbiCustomRegistry.cpp(519)"
        rf"\onnxruntime_pybind11_state.pyd!00006FFFF8A1B2C3: (caller: 00006FFFF8A0{thread}F) "
        f"Exception(3) tid({thread}) {ending}\r\n"
    )


@pytest.mark.parametrize(
    ("ending", "cause", "words"),
    [
        (
            "80070057 The parameter is incorrect.",
            "provider_error",
            "E_INVALIDARG (80070057): the parameter is incorrect",
        ),
        ("80070057 参数错误。", "provider_error", "E_INVALIDARG (80070057): the parameter is incorrect. 参数错误。"),
        ("8007000E Zu wenig Speicher.", "out_of_memory", "E_OUTOFMEMORY (8007000E): out of memory. Zu wenig Speicher."),
        ("887A0006", "device_lost", "DXGI_ERROR_DEVICE_HUNG (887A0006): the device hung"),
        ("80001234 Something new.", "provider_error", "HRESULT (80001234): Something new."),
    ],
)
def test_an_hresult_is_named_in_words_without_addresses(ending, cause, words):
    failure = directml_error(ending)
    assert (failure.cause, failure.detail) == (cause, f"Exception during initialization: {words}")


def test_one_error_on_two_threads_is_one_error_and_two_errors_are_two():
    incorrect = "80070057 The parameter is incorrect."
    assert directml_error(incorrect, "128") == directml_error(incorrect, "4a1")
    for other in ("8007000E Not enough memory resources.", "80004005 Unspecified error"):
        assert not is_same_failure(directml_error(incorrect), directml_error(other))
        assert not is_same_failure(directml_error(other), directml_error(incorrect))
