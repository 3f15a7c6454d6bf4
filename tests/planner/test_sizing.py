"""`spectp plan --devices`. How close it comes to real peaks is a benchmark's business."""

import copy
import json
import re

import pytest
import tiny_models
import torch
import yaml
from helpers import kept_bytes
from torch.utils.flop_counter import FlopCounterMode

import spectp
from spectp.cli import main
from spectp.cli.parser import _parser


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=6)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder := tmp_path_factory.mktemp("only a config"))
    return str(folder), model


@pytest.fixture
def ask(saved, capfd):
    def run(words):
        capfd.readouterr()
        assert main(["plan", saved[0], "--kernels", "cpu", "--json", *words.split()]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def test_the_figures_are_those_of_a_real_step(saved, ask):
    model, ids = saved[1], torch.full((2, 1024), 5)
    (found,) = ask("--train --batch 2 --tokens 1k")["layouts"]
    weights = sum(p.nbytes for p in model.parameters())
    assert [found[f"{k}_bytes"] for k in ("weights", "gradients")] == [weights] * 2
    kept = kept_bytes(model, lambda: model(ids, labels=ids))
    assert kept <= found["activations_bytes"] < 1.15 * kept
    assert ask("--tp 1 --tokens 1k --train")["layouts"][0]["activations_bytes"] < 0.6 * kept
    (lighter,) = ask("--lora 2 --checkpointing --batch 2 --tokens 1k")["layouts"]
    assert lighter["activations_bytes"] < kept / 3
    assert lighter["optimizer_bytes"] < weights / 5


def test_the_line_of_code_gives_that_layout_and_its_traffic(saved, ask):
    def run(code):
        scope, ids = {"spectp": spectp, "torch": torch, "model": saved[1]}, torch.full((1, 64), 5)
        exec(code, scope)
        with spectp.record_collectives() as records:
            scope["model"](ids, labels=ids).loss.backward()
        held = sum(spectp.local_tensor(p).nbytes for p in saved[1].parameters())
        return held, sum(record.nbytes for record in records)

    layouts = ask("--devices 2 --train --tokens 64")["layouts"]
    assert len(layouts) == 9
    per_sample = [one["seconds_per_sample"] for one in layouts]
    assert per_sample == sorted(per_sample)
    for one in (one for one in layouts if one["zero_stage"] == 0):
        found = spectp.spawn(run, 2, one["code"], timeout=100)[0]
        assert found == pytest.approx((one["weights_bytes"], one["traffic_bytes"]), rel=0.02)


def test_the_choice_follows_the_links_and_its_yaml_is_a_config(ask):
    job = "--tp 2 --devices 4 --train --devices-per-host 2 --tflops 0.1"
    slow, fast = (ask(f"{job} --network {speed}")["layouts"] for speed in ("10Mbit", "50GB/s"))
    assert slow[0]["traffic_bytes"] / slow[0]["data"] <= fast[0]["traffic_bytes"] / fast[0]["data"]
    assert slow[0]["seconds_per_sample"] > 10 * fast[0]["seconds_per_sample"]
    config = spectp.ParallelConfig(**yaml.safe_load(slow[0]["yaml"]))
    assert (config.tp_degree, config.zero_stage) == (2, slow[0]["zero_stage"])


def test_the_traced_arithmetic_is_that_of_a_real_step(saved, ask):
    ids = torch.full((1, 8), 5)
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(saved[1])(ids, labels=ids).loss.backward()
    (found,) = ask("--train --tokens 8 --tflops 0.000002")["layouts"]  # it reaches half of that
    assert found["seconds_per_sample"] == pytest.approx(counter.get_total_flops() / 1e6, rel=0.1)


def test_half_precision_trains_with_master_weights(ask):
    job = "--train --tokens 8 --dtype bfloat16"
    (mixed,), (pure,) = (ask(f"{job} {more}")["layouts"] for more in ("", "--no-master-weights"))
    for key in ("weights_bytes", "gradients_bytes", "optimizer_bytes"):
        assert mixed[key] == 2 * pure[key]
    assert "dtype=torch.float32" in mixed["python"] and "compute_dtype" not in pure["python"]


def test_five_layouts_are_shown_and_an_uncounted_quantisation_is_named(saved, tmp_path, capfd):
    config = copy.deepcopy(saved[1].config)
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(tmp_path)
    for more, rows in (([], 5), (["--all"], 8)):
        assert main(["plan", str(tmp_path), *"--tp 1 --devices 2 --train".split(), *more]) == 0
        text = capfd.readouterr().out
        assert len(re.findall(r"^1 +\d ", text, re.MULTILINE)) == rows and "(gptq)" in text


@pytest.mark.sweep
def test_if_nothing_fits_it_says_what_would(ask):
    job = "--tp 1 --devices 1 --train --tokens 2k --memory 20MB"
    answer = ask(job)
    assert not answer["fits"] and not answer["layouts"]
    changes = {change.split()[0]: change for change in answer["would_fit"]}
    assert changes.keys() >= {"--memory", "--devices", "--tokens", "--checkpointing"}
    for change in changes.values():
        assert ask(f"{job} {change}")["fits"], change


def test_it_suggests_the_fewest_devices_that_fit(ask):
    job = "--tp 1 --train --tokens 8 --kernels gpu"
    at_three = ask(f"{job} --devices 3")["smallest"]["peak_bytes"]
    answer = ask(f"{job} --devices 1 --memory {at_three}")
    assert "--devices 3" in answer["would_fit"]


def test_float16_s_traffic_is_that_of_a_real_step(saved, ask):
    def run():
        model, ids = copy.deepcopy(saved[1]).half(), torch.full((1, 64), 5)
        spectp.init_module(model)
        with spectp.record_collectives() as records:
            model(ids, labels=ids).loss.backward()
        return sum(record.nbytes for record in records)

    job = "--devices 2 --tp 2 --train --tokens 64 --dtype float16 --no-master-weights"
    (found,) = ask(job)["layouts"]
    assert spectp.spawn(run, 2, timeout=100)[0] == pytest.approx(found["traffic_bytes"], rel=0.02)


def test_offloading_moves_gradients_and_state_to_the_host(ask):
    job = "--tp 1 --devices 1 --kernels gpu --tokens 16"
    (usual,), (offloaded,) = (ask(f"{job} {way}")["layouts"] for way in ("--train", "--offload"))
    assert offloaded["host_bytes"] == 4 * usual["weights_bytes"] and not usual["host_bytes"]
    assert offloaded["gradients_bytes"] == offloaded["optimizer_bytes"] == 0
    assert offloaded["peak_bytes"] < usual["peak_bytes"] and "offload=True" in offloaded["code"]


@pytest.mark.parametrize("size", ["80GB", "80G", "80 gb", "74.6GiB"])
def test_sizes_are_read_as_people_type_them(size):
    options = spectp.cli.parser._parser().parse_args(
        ["plan", "x", "--memory", size, "--tokens=32k"]
    )
    assert (round(options.memory, -9), options.tokens) == (80e9, 32768)


@pytest.mark.parametrize(
    "words",
    [
        "--memory 80",
        "--memory lots",
        "--memory=-1GB",
        "--tokens 0",
        "--tokens 1e99",
        "--lora x",
        "--link 3",
    ],
)
def test_nonsense_is_named(words, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "model", *words.split()])
    assert " is not a " in capfd.readouterr().err


@pytest.mark.parametrize(
    "speed", ["100Gb/s", "100Gbps", "100 Gbit/s", "100gbit", "12.5GB/s", "12.5 GB", "12500MBps"]
)
def test_a_speed_is_in_bits_or_bytes_as_its_case_says(speed):
    assert _parser().parse_args(["plan", "model", "--network", speed]).network == 12.5e9


def test_a_speed_in_lower_case_is_refused_as_ambiguous(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "model", "--link", "100gb/s"])
    assert "write 100Gb/s or 100GB/s" in capfd.readouterr().err


def test_expert_layouts_and_their_traffic(tmp_path, capfd):
    model = tiny_models.build("MixtralForCausalLM", num_hidden_layers=4)
    model.config.architectures = ["MixtralForCausalLM"]
    model.config.save_pretrained(tmp_path)
    words = "--tp 1 --devices 2 --train --tokens 128 --kernels cpu --json"
    assert main(["plan", str(tmp_path), *words.split()]) == 0
    layouts = json.loads(capfd.readouterr().out)["layouts"]
    assert {one["expert"] for one in layouts} == {1, 2}
    layouts.sort(key=lambda one: (one["traffic_bytes"] / one["data"], one["zero_stage"]))
    assert layouts[0]["expert"] == 2

    def run(code):
        exec(code, {"spectp": spectp, "model": model})
        ids = tiny_models.text_batch(1, 128, torch.distributed.get_rank())["input_ids"]
        with spectp.record_collectives() as records:
            model(ids, labels=ids).loss.backward()
        held = (
            sum(spectp.local_tensor(t).nbytes for t in pair)
            for pair in zip(*((p, p.grad) for p in model.parameters()), strict=True)
        )
        return *held, sum(record.nbytes for record in records)

    found = spectp.spawn(run, 2, layouts[0]["code"], timeout=100)
    expected = [layouts[0][f"{key}_bytes"] for key in ("weights", "gradients", "traffic")]
    assert torch.tensor(found).double().mean(0).tolist() == pytest.approx(expected, rel=0.1)
    assert main(["plan", str(tmp_path), "--ep", "8"]) != 0
    assert "at most the number of experts, of which this model has 4" in capfd.readouterr().err
