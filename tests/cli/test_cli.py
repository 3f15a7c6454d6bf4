import json
import subprocess
import sys
from functools import partial

import pytest
import tiny_models
import tokenizers
import torch
import transformers
from helpers import FORMAT_1

import spectp
from spectp.cli import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my modèle")
    model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=2, initializer_range=0.2).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny_models.VOCABULARY)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder), model


def as_json(capfd, *arguments):
    capfd.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_plan(saved, capfd, tmp_path):
    data = as_json(
        capfd, "plan", saved[0], "--tp", 2, "--tokens", 10, "--output", tmp_path / "plan.json"
    )
    plan = spectp.Plan.load(tmp_path / "plan.json")
    assert plan == spectp.make_plan(saved[1], 2)
    assert data["inference_bytes"] == max(plan.bytes_by_rank())
    assert data["traffic"]["forward_bytes"] == (1 + 2 * 2) * 10 * 64 * 4


def test_verify(saved, capfd):
    assert as_json(capfd, "verify", saved[0], "--tp", 3)["difference"] < 1e-4


def test_generate(saved, capfd):
    tokens = saved[1].generate(torch.tensor([[5, 9]]), max_new_tokens=6)[0, 2:]
    text = " ".join(f"w{token}" for token in tokens)
    assert as_json(capfd, "generate", saved[0], "w5 w9", "--max-new-tokens", 6)["text"] == text
    assert main(["generate", saved[0], "--tp", "2", "w5 w9", "--max-new-tokens", "6"]) == 0
    streamed, speed = capfd.readouterr().out.splitlines()
    assert (streamed.strip(), "a second" in speed) == (text, True)


@pytest.mark.sweep
def test_generate_compiled(saved, capfd, monkeypatch):
    tokens = saved[1].generate(torch.tensor([[5, 9]]), max_new_tokens=6)[0, 2:]
    arguments = "generate", saved[0], "--compile", "w5 w9", "--max-new-tokens", 6
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=announcing))
    assert main([*map(str, arguments), "--json"]) == 0
    output = capfd.readouterr()
    assert json.loads(output.out)["text"] == " ".join(f"w{token}" for token in tokens)
    assert output.err.count("one graph") == 2
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(list(map(str, arguments))) == 1
    assert "needs a C++ compiler" in capfd.readouterr().err


def announcing(graph, inputs):
    print("one graph", file=sys.stderr)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_checkpoint(capfd, tmp_path):
    assert as_json(capfd, "checkpoint", "inspect", FORMAT_1)["dp_degree"] == 2
    assert as_json(capfd, "checkpoint", "merge", FORMAT_1, tmp_path / "a")["split_tensors"] == 0
    assert (
        as_json(capfd, "checkpoint", "redist", FORMAT_1, tmp_path / "b", "--tp", 3)["tp_degree"]
        == 3
    )
    assert as_json(capfd, "checkpoint", "check", tmp_path / "b") == {"ok": True}


def test_errors_are_one_line(capfd, tmp_path):
    assert main(["checkpoint", "check", str(tmp_path / "absent")]) == 1
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "model", "--tp", "0"])
    assert [line[:14] for line in capfd.readouterr().err.splitlines()] == ["spectp: error:"] * 2


@pytest.mark.parametrize("command", ["plan", "verify"])
def test_a_mistyped_folder_is_named(command, capfd, tmp_path):
    assert main([command, str(tmp_path / "modèle")]) == 1
    assert f"there is no folder '{tmp_path / 'modèle'}'" in capfd.readouterr().err.splitlines()[-1]


def test_a_folder_without_a_tokenizer_is_named(saved, capfd, tmp_path):
    saved[1].save_pretrained(tmp_path)
    assert main(["generate", str(tmp_path), "hello"]) == 1
    assert "tokenizer.save_pretrained" in capfd.readouterr().err.splitlines()[-1]


def test_transformers_is_optional():
    code = "import sys; sys.modules['transformers'] = None; "
    code += "from spectp.cli import main; sys.exit(main(['plan', 'x']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "'transformers' extra" in done.stderr) == (1, True)
