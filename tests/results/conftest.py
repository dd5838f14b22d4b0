import pytest

import gpuonnx
from gpuonnx import demo


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def session():
    return gpuonnx.Session(demo.MODEL)


@pytest.fixture(scope="session")
def healthy(session):
    return session.diff()


@pytest.fixture(scope="session")
def flawed():
    return gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax]).diff()
