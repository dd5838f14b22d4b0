import pytest

from tests.providers.ort.test_live_failures import surrounded
from tests.support.cases import CASES

_DIFFS = {}


@pytest.fixture
def live(webgpu):
    """The diff of one of the plugin's real faults, among healthy nodes. Its Session is gone."""

    def diff(name):
        if name not in _DIFFS:
            model, feeds = surrounded(*CASES[name]())
            with webgpu(model) as session:
                _DIFFS[name] = session.diff(feeds)
        return _DIFFS[name]

    return diff
