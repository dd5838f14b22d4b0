"""The `decode` command."""

import argparse
import re
from pathlib import Path
from typing import Any

from gpuonnx.cli import commands
from gpuonnx.errors import InputError


def add_decode(subparsers: Any, parents: list[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "decode",
        parents=parents,
        help="generate tokens with a language model, and judge each step",
        epilog="--inputs gives other inputs, such as an encoder's states. Exits as diff does.",
    )
    parser.set_defaults(command=_run)
    prompt = parser.add_mutually_exclusive_group(required=True).add_argument
    prompt("--prompt", action="append", metavar="TEXT", help="needs a tokenizer; repeat it for a batch")
    prompt("--input-ids", type=_ids, action="append", metavar="IDS", help="the prompt, as 1,504,3575; or repeated")
    option = parser.add_argument
    option("--tokens", type=int, default=32, metavar="N", help="the number of steps")
    option("--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json; by default the one beside the model")
    option("--cache", type=_pair, action="append", default=[], metavar="INPUT=OUTPUT", help="a cache of unusual name")
    option("--quick", action="store_true", help="go node by node only where the logits or the cache part")
    option("--workers", type=int, metavar="N", help="processes that judge steps side by side; by default up to 8")


def _ids(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d{1,18}([,\s]+\d{1,18})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} must look like 1,504,3575")
    return [int(each) for each in re.findall(r"\d+", text)]


def _pair(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([^=]+)=(.+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} must look like past_0=present_0")
    return match[1], match[2]


def _run(options: argparse.Namespace) -> int:
    if len(options.inputs) > 1:
        raise InputError("decode takes --inputs once.")
    session, earlier = commands.diff_session(options)
    diff = session.decode(
        options.prompt or options.input_ids,
        options.tokens,
        next(iter(options.inputs), None),
        cache=dict(options.cache),
        tokenizer=options.tokenizer,
        quick=options.quick,
        workers=options.workers,
        rtol=options.rtol,
        atol=options.atol,
        sanitize=options.sanitize,
    )
    return commands.finish_diff(diff, options, earlier)
