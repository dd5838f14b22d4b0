"""Real models from Hugging Face. Tests never download: `python -m tests.support.hub` does."""

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache

FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "resnet-50-weights": ("microsoft/resnet-50", "model.safetensors"),
    "distilgpt2-weights": ("distilbert/distilgpt2", "model.safetensors"),
    "distilgpt2-config": ("distilbert/distilgpt2", "config.json"),
    "distilgpt2-tokenizer": ("distilbert/distilgpt2", "tokenizer.json"),
}


def downloaded(name):
    """The file's path. Skips the test if it is not in the Hugging Face cache."""
    path = try_to_load_from_cache(*FILES[name])
    if not isinstance(path, str):
        pytest.skip(f"needs {FILES[name][0]}: run `uv run python -m tests.support.hub`")
    return path


if __name__ == "__main__":
    for repository, file in FILES.values():
        print(hf_hub_download(repository, file))
