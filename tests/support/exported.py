"""A small PyTorch model, as each of torch's exporters writes it."""

import io
import warnings
from contextlib import redirect_stdout
from functools import cache

import onnx
import torch
from torch import nn

import gpuonnx
from tests.support.graphs import rand

FEEDS = {"x": rand(0, 1, 4, 8)}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        scores = self.query(x) @ x.transpose(-1, -2)
        weights = scores.softmax(-1)
        return weights @ x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.ln, self.ln_1, self.act = Attention(), nn.LayerNorm(8), nn.LayerNorm(8), nn.Tanh()
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU()))

    def forward(self, x):
        x = self.act(x + self.attn(self.ln(x)))
        return self.act(x + self.mlp(self.ln_1(x)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return -x


def export(module, **options):
    module, arguments, file = module.eval(), (torch.from_numpy(FEEDS["x"]),), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        if options["dynamo"]:
            return torch.onnx.export(module, arguments, input_names=["x"], **options).model_proto
        torch.onnx.export(module, arguments, file, input_names=["x"], **options)
    return onnx.load_from_string(file.getvalue())


@cache
def encoder(**options):
    torch.manual_seed(0)
    return export(Encoder(), **options)


def with_second_softmax_wrong(model):
    """The diff of the encoder in which the Softmax of blocks.1.attn is patched."""
    output = [node.output[0] for node in model.graph.node if node.op_type == "Softmax"][1]
    return gpuonnx.Session(model).diff(FEEDS, patch={output: lambda y: y[..., ::-1]})
