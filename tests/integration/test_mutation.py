import json
import subprocess
import sys

import pytest

from tests import ROOT
from tests.integration.mutation import outcome, own_models


def test_the_originals_run():
    assert [outcome(model.SerializeToString(), feeds) for model, feeds in own_models()] == ["ran"] * 3


@pytest.mark.parametrize("arguments", [["0", "150"]])
def test_a_mutant_ends_in_a_result_or_in_one_of_our_errors(arguments):
    command = [sys.executable, "-m", "tests.integration.mutation", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).keys() == {"ran", "node named", "refused"}, done.stderr
