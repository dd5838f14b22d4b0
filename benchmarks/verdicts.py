"""Plants seeded faults in real models, and scores `Session.diff` beside "the first tensor that fails allclose".

python -m benchmarks.verdicts FOLDER, where export_models.py has put distilgpt2 and dinov2-small, also in float16,
and convert_models.py smollm2-int4.
"""

import argparse
import itertools
import multiprocessing
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from onnx import numpy_helper

import gpuonnx
from benchmarks import faults, verdict_tables
from benchmarks.verdict_tables import TOLERANCES
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.support.resnet import resnet_50

HALF_ACCUMULATORS = {"ort:webgpu"}  # the providers that keep float16 sums in float16


def in_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def prompt(tokens: int) -> dict:
    """SmolLM2's inputs for the start of a sentence, with an empty cache."""
    ids = np.array([[504, 3575, 282, 4649, 314, 7042, 28, 284, 357, 314, 1343, 327, 624, 1421, 282, 260][:tokens]])
    cache = np.zeros((1, 3, 0, 64), np.float16)
    past = {f"past_key_values.{layer}.{part}": cache for layer in range(30) for part in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **past}


def models(folder: Path) -> dict[str, tuple[Callable[[], object], dict]]:
    """For each name, the way to get the model and the arguments that choose its inputs."""
    sentence, image = {"feeds": padded_sentence(length=16, tokens=12)}, {"shapes": {"image": (1, 3, 64, 64)}}
    files = {name: {} for name in ("distilgpt2", "distilgpt2-float16", "dinov2-small", "dinov2-small-float16")}
    files["smollm2-int4"] = {"feeds": prompt(12)}
    return {
        "minilm": (partial(downloaded, "minilm"), sentence),
        "minilm-int8": (partial(downloaded, "minilm-int8"), sentence),
        "resnet-50": (resnet_50, image),
        "resnet-50-float16": (lambda: in_float16(resnet_50()), image),
        **{name: (partial(folder.joinpath, f"{name}.onnx"), inputs) for name, inputs in files.items()},
    }


def is_close(got: np.ndarray, want: np.ndarray, tolerance: float) -> bool:
    return np.allclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance, equal_nan=True)


def first_not_close(healthy: gpuonnx.Diff, sites: list[faults.Site], tolerance: float) -> int:
    """The position of the site that the allclose rule blames in a healthy run; past the end if there is none."""
    pairs = ((healthy.trace[site.tensor], healthy.reference[site.tensor]) for site in sites)
    return next((at for at, pair in enumerate(pairs) if not is_close(*pair, tolerance)), len(sites))


def planted(session: gpuonnx.Session, inputs: dict, run: list[faults.Fault]) -> Iterator[tuple[faults.Fault, dict]]:
    """One whole diff with these faults in it, and a row for each that changed its tensor."""
    rows = {}

    def plant(fault: faults.Fault, right: np.ndarray) -> np.ndarray:
        faulty = fault(right)
        size, changed = faults.measure(right, faulty)
        if changed:
            is_due = size >= faults.target(right.dtype, changed == 1, fault.site.is_half_sum)
            rows[fault] = {"dtype": right.dtype.name, "size": size, "changed": changed, "is_due": is_due}
        return faulty

    diff = session.diff(**inputs, patch={fault.site.tensor: partial(plant, fault) for fault in run})
    guilty = {fault.site.node for fault in rows}
    blamed = {finding.node for finding in diff.culprits if finding.verdict == "mismatch" and len(finding.nodes) == 1}
    innocent = [finding for finding in diff.culprits if not guilty.issuperset(finding.nodes)]
    for finding in innocent:
        print(f"An innocent node was blamed. {finding}", file=sys.stderr)
    for fault, row in rows.items():
        # Any fault of the run may have caused an innocent's blame, so all of them pay for it.
        yield fault, row | {"found": fault.site.node in blamed, "gpuonnx": fault.site.node in blamed and not innocent}


def score(session: gpuonnx.Session, inputs: dict, count: int, per_run: int, seed: int) -> tuple[dict, list[dict]]:
    """A row for the healthy run, and one for each fault."""
    healthy = session.diff(**inputs)
    table = healthy.table[healthy.table.placement == "gpu"]
    sites = [
        faults.Site(row.node, row.op_type, name, healthy.provider in HALF_ACCUMULATORS and row.op_type in faults.SUMS)
        for row in table.itertuples()
        for name in filter(None, row.outputs)
    ]
    formats = dict(zip(table.node, table.computed_in, strict=True))
    first = {tolerance: first_not_close(healthy, sites, tolerance) for tolerance in TOLERANCES}
    if healthy.culprits:
        print(healthy, file=sys.stderr)
    summary = {"device": healthy.device, "nodes": len(table)}
    summary |= {"gpuonnx": bool(healthy.culprits)} | {tolerance: at < len(sites) for tolerance, at in first.items()}
    rows = []
    for run in faults.draw_runs(sites, healthy.trace, count, per_run, seed):
        for fault, row in planted(session, inputs, run):
            site = fault.site
            row |= {"node": site.node, "op_type": site.op_type, "family": faults.family(site.op_type)}
            row["computed_in"] = formats[site.node]
            # The rule names one node a run, so it gets each fault alone. Up to the fault, that run is the healthy one.
            alone, want = fault(healthy.trace[site.tensor]), healthy.reference[site.tensor]
            row |= {t: sites.index(site) <= at and not is_close(alone, want, t) for t, at in first.items()}
            rows.append(row | {"kind": fault.kind.__name__.replace("_", " ")})
    return summary, rows


def job(folder: Path, per_run: int, name: str, provider: str, count: int, seed: int) -> tuple[dict, list[dict]]:
    load, inputs = models(folder)[name]
    where = {"model": name, "provider": provider, "seed": seed}
    draws = zlib.crc32(f"{name} {provider} {seed}".encode())
    with gpuonnx.Session(load(), provider, progress=False) as session:
        summary, rows = score(session, inputs | {"seed": seed}, count, per_run, draws)
    print(f"{name} on {provider}, seed {seed}: {len(rows)} faults", file=sys.stderr)
    return where | summary, [where | row for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(models(Path())), default=list(models(Path())))
    parser.add_argument("--providers", nargs="+", default=["wgpu", "ort:webgpu", "ort:cuda"])
    parser.add_argument("--faults", type=int, default=60, help="for each model, provider and seed")
    parser.add_argument("--per-run", type=int, default=20, help="faults in one diff")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="processes side by side")
    parser.add_argument("--csv", type=Path, help="write a row for each fault here")
    options = parser.parse_args()
    cases = itertools.product(reversed(options.models), options.providers, [options.faults], options.seeds)
    healthy, scored = [], []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for done in as_completed([pool.submit(job, options.folder, options.per_run, *case) for case in cases]):
            summary, rows = done.result()
            healthy.append(summary)
            scored += rows
            if options.csv:
                pd.DataFrame(scored).to_csv(options.csv, index=False)
    print(verdict_tables.report(pd.DataFrame(healthy).sort_values("provider"), pd.DataFrame(scored)))


if __name__ == "__main__":
    main()
