"""ONNX's own node tests, from the installed onnx package."""

import re

import pytest

from tests import ROOT
from tests.support.conformance import exceptions, is_core, node_cases, outcome

SHARES = 20  # the cases take seconds to generate, which collection should not wait for


@pytest.mark.spread
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case_passes_on_the_gpu_or_is_listed(share):
    """A listed case that starts to pass fails this too."""
    listed, surprises = exceptions(), []
    for name, case in list(node_cases().items())[share::SHARES]:
        result, why = outcome(case)
        if result not in listed.get(name, "gpu").split("|"):
            surprises.append(f"{name}: {result}, listed as {listed.get(name, 'gpu')}. {why[:300]}")
    assert not surprises, "\n".join(surprises)


def test_the_list_leaves_enough_and_the_docs_give_its_counts():
    cases, listed = node_cases(), exceptions()
    assert listed.keys() <= cases.keys()
    passing = [name for name in cases if "fails" not in listed.get(name, "")]
    on_gpu = [name for name, case in cases.items() if is_core(case) and name not in listed]
    assert len(passing) >= 2150
    assert len(on_gpu) >= 1050
    page = (ROOT / "docs" / "conformance.md").read_text(encoding="utf-8")
    assert re.search(rf"\| {len(passing):,} \| {len(on_gpu):,} \|", page)
