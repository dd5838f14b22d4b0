"""Exports real models to ONNX with torch, for the other benchmarks. Needs torch, transformers and onnxscript.

python benchmarks/export_models.py FOLDER [NAME ...] [--random-weights] [--float16]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

TOKENS = torch.randint(1, 1000, (1, 12))
TEXT = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
# The default attention exports IsNaN nodes, which ONNX Runtime's WebGPU provider would leave to the CPU.
BERT = transformers.BertConfig(attn_implementation="eager")
# Each has its hub name, its class, a configuration for random weights, and example inputs.
MODELS = {
    "resnet-50": (
        "microsoft/resnet-50",
        transformers.AutoModelForImageClassification,
        transformers.ResNetConfig(),
        {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
    "bert-base": ("google-bert/bert-base-uncased", transformers.AutoModel, BERT, TEXT),
    "distilgpt2": (
        "distilbert/distilgpt2",
        transformers.AutoModelForCausalLM,
        transformers.GPT2Config(n_layer=6),
        TEXT,
    ),
    "dinov2-small": (
        "facebook/dinov2-small",
        transformers.AutoModel,
        transformers.Dinov2Config(hidden_size=384, num_attention_heads=6),
        {"pixel_values": torch.randn(1, 3, 56, 56)},
    ),
}

# The speed benchmarks run these at several shapes, as opset 17 models from torch's TorchScript exporter.
DYNAMIC_AXES = {"resnet-50": {0: "batch"}, "bert-base": {0: "batch", 1: "length"}}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def torch_model(name: str, random_weights: bool) -> torch.nn.Module:
    repository, kind, configuration, inputs = MODELS[name]
    torch.manual_seed(0)
    model = kind.from_config(configuration) if random_weights else kind.from_pretrained(repository)
    model.config.use_cache = False
    return FirstOutput(model, list(inputs)).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--float16", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        model, inputs = torch_model(name, options.random_weights), MODELS[name][-1]
        settings: dict[str, Any] = {"input_names": list(inputs), "verbose": False}
        if axes := DYNAMIC_AXES.get(name):
            settings |= {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(inputs, axes)}
        if options.float16:
            model, name = model.half(), f"{name}-float16"
            inputs = {key: value.half() if value.is_floating_point() else value for key, value in inputs.items()}
        torch.onnx.export(model, tuple(inputs.values()), options.folder / f"{name}.onnx", **settings)


if __name__ == "__main__":
    main()
