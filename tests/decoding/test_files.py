"""Saving, and the command line."""

import json

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli, demo
from tests.support.decoders import decoder_only, greedy, merged_decoder, word_tokenizer
from tests.support.graphs import rand


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.slow
def test_a_saved_decoding_says_the_same(tmp_path, quick):
    session = gpuonnx.Session(decoder_only(), kernels=[demo.flawed_softmax])
    diff = session.decode(["w3 w1 w4 w1", "w7"], 9, tokenizer=word_tokenizer(), quick=quick)
    diff.save(tmp_path / "run.gpuonnx")
    loaded = gpuonnx.load(tmp_path / "run.gpuonnx")
    assert isinstance(loaded, gpuonnx.DecodeDiff) and diff.culprits
    assert (str(loaded), loaded.to_dict(), loaded.culprits) == (str(diff), diff.to_dict(), diff.culprits)
    assert loaded.steps.equals(diff.steps)
    assert np.array_equal(loaded.trace["shares"], diff.trace["shares"])
    loaded.to_html(tmp_path / "run.html")
    loaded.save(tmp_path / "run.gpuonnx")


def test_logits_that_are_not_finite_can_be_saved_and_printed(tmp_path):
    diff = gpuonnx.Session(decoder_only()).decode([[1], [2]], 2, patch={"logits": lambda x: x * np.nan})
    assert diff.divergence["reason"] == "fault" and "the logits are not finite" in str(diff)
    diff.save(tmp_path / "run.gpuonnx")
    assert json.loads(json.dumps(diff.to_dict(), allow_nan=False)) == gpuonnx.load(tmp_path / "run.gpuonnx").to_dict()


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(decoder_only(), "model.onnx")
    word_tokenizer().save("tokenizer.json")
    assert cli.main(["decode", "model.onnx", "--prompt", "w3 w1", "--tokens", "3", "--save", "s", "--html", "h"]) == 0
    printed = capsys.readouterr().out
    assert f"'w3 w1' → ' w{greedy([3, 1], 1)[0]} " in printed and (tmp_path / "h").exists()
    assert cli.main(["show", "s"]) == 0 and capsys.readouterr().out == printed
    assert cli.main(["show", "s", "--sample", "1"]) == 0
    assert cli.main(["decode", "model.onnx", "--input-ids", "3,1", "--tokens", "2", "--rtol", "0", "--atol", "0"]) == 1
    assert cli.main(["decode", "model.onnx", "--input-ids", "3", "--tokens", "1", "--save", "model.onnx"]) == 2


def test_the_command_takes_an_encoders_states(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(merged_decoder(), "model.onnx")
    np.savez("states.npz", encoder_hidden_states=(states := rand(9, 1, 6, 8)))
    command = ["decode", "model.onnx", "--input-ids", "1", "--tokens", "4", "--quick", "--json"]
    assert cli.main(command) == 2 and "Run the encoder first" in capsys.readouterr().err
    assert cli.main([*command, "--inputs", "states.npz"]) == 0
    assert [step["token"] for step in json.loads(capsys.readouterr().out)["steps"]] == greedy([1], 4, states[0])
