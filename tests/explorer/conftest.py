import pytest

import gpuonnx
from gpuonnx import demo
from tests.explorer.driving import NoBrowser, chromium


@pytest.fixture(scope="module")
def browser():
    try:
        with chromium() as launched:
            yield launched
    except NoBrowser as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def flawed():
    return gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax])
