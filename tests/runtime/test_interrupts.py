import importlib

import pytest

from gpuonnx.runtime import interrupts


@pytest.mark.parametrize("name", interrupts._OWN_MODULES)
def test_the_protected_modules_exist(name):
    importlib.import_module(name)
