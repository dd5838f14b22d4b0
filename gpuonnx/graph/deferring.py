"""Imports a library without the dependencies that we never use."""

import importlib
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any


def import_deferring(name: str, deferred: Collection[str]) -> None:
    """Import a module, but those `deferred` of its imports only when it first uses them. Nobody else is affected."""
    stand_ins = {other: _StandIn(other) for other in deferred if other not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        importlib.import_module(name)
    finally:
        for stand_in in stand_ins.values():
            _withdraw(stand_in)


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), attribute)


def _withdraw(stand_in: _StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
