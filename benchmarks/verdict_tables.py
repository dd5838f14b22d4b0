"""The tables that verdicts.py prints."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd

TOLERANCES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)  # each is both rtol and atol
JUDGES = ["gpuonnx", *TOLERANCES]
HEADINGS = ["gpuonnx", *(f"allclose 1e{round(math.log10(tolerance))}" for tolerance in TOLERANCES)]


def report(healthy: pd.DataFrame, scored: pd.DataFrame) -> str:
    parts = [*healthy.device.unique(), "Healthy runs with a false alarm", _false_alarms(healthy)]
    if len(scored):
        scored = scored.assign(dtype=scored["dtype"].where(scored["dtype"].str.startswith("float"), "integers"))
        scored = scored.assign(dtype=scored["dtype"].where(scored.computed_in != "tf32", "float32 in TF32"))
        due = scored[scored.is_due]
        parts += [f"{len(scored):,} faults, of which {len(due):,} reach the target size. Exactly right among those"]
        parts += [_shares(due, by) for by in (["provider", "dtype"], ["seed"], ["kind"], ["family"], ["model"])]
        parts += [f"Faults in a run that blamed an innocent node: {(scored.found & ~scored.gpuonnx).sum()}"]
        parts += ["Sizes, without data movement", _sizes(scored[scored.family != "data movement"])]
    return "\n\n".join(parts)


def _false_alarms(healthy: pd.DataFrame) -> str:
    rows = [
        [provider, len(runs), f"{runs.nodes.sum():,}", *runs[JUDGES].sum()]
        for provider, runs in healthy.groupby("provider", sort=False)
    ]
    return _table(["provider", "runs", "nodes", *HEADINGS], rows)


def _shares(due: pd.DataFrame, by: list[str]) -> str:
    groups = [*((", ".join(map(str, key)), group) for key, group in due.groupby(by)), ("all", due)]
    rows = [[name, f"{len(group):,}", *(f"{share:.1%}" for share in group[JUDGES].mean())] for name, group in groups]
    return _table([", ".join(by), "faults", *HEADINGS], rows)


def _sizes(scored: pd.DataFrame) -> str:
    rows = []
    for key, group in scored.groupby(["provider", "dtype"]):
        found, missed, small = group[group.found], group[~group.found], group[~group.is_due]
        extremes = (
            found["size"].min(),
            missed["size"][missed.changed > 1].max(),
            missed["size"][missed.changed == 1].max(),
        )
        sizes = ["none" if np.isnan(size) else f"{size:.1e}" for size in extremes]
        tiny = group[(group["size"] >= 0.01) & (group["size"] < 0.02) & (group.changed > 1)]
        counts = [f"{part.found.sum()} of {len(part)}" for part in (small, tiny)]
        rows.append([", ".join(key), *sizes, *counts])
    headings = ["smallest found", "largest missed", "largest missed, one element", "found below the target"]
    headings.append("found from 1% to 2%")
    return _table(["provider, dtype", *headings], rows)


def _table(headings: list[str], rows: Iterable[list]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [headings, ["---"] * len(headings), *rows])
