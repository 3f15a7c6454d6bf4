"""The layout from flags, a file or accelerate's own config; and models that TRL loads by name."""

import subprocess
import sys
from unittest import mock

import accelerate
import datasets
import pytest
import tiny_models
import torch
import transformers
import trl
from helpers import stored_share

import spectp
from spectp.deferred.tensors import DeferredTensor
from spectp.runtime import parallelize

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def test_flags_and_files_fill_the_config(tmp_path):
    def parser():
        return trl.TrlParser((spectp.ParallelConfig,))

    wanted = spectp.ParallelConfig(2, zero_stage=3, compute_dtype=torch.bfloat16, offload=True)
    flags = "--tp_degree 2 --zero_stage 3 --compute_dtype bf16 --offload".split()
    (file := tmp_path / "run.yaml").write_text(
        "tp_degree: 2\nzero_stage: 3\ncompute_dtype: bfloat16\noffload: true"
    )
    assert parser().parse_args_and_config(flags)[0] == wanted
    assert parser().parse_args_and_config(["--config", str(file)])[0] == wanted
    assert transformers.HfArgumentParser(spectp.ParallelConfig).parse_yaml_file(file)[0] == wanted
    for line in (
        "tp_degree: 0",
        "zero_stage: 4",
        "compute_dtype: bf61",
        "offload: 2",
        "tp_size: 2",
    ):
        file.write_text(line)
        with pytest.raises(ValueError, match=line.partition(":")[0]):
            parser().parse_args_and_config(["--config", str(file)])


def test_accelerate_s_config_gives_the_mesh(tmp_path):
    def run():
        def trainer(options=(), **sizes):
            theirs = accelerate.ParallelismConfig(**sizes)
            arguments = transformers.TrainingArguments(
                tmp_path, use_cpu=True, parallelism_config=theirs
            )
            return spectp.hf.Trainer(
                tiny_models.build("LlamaForCausalLM"), arguments, **dict(options)
            )

        made = trainer(tp_size=2, dp_shard_size=2)
        assert made.pg.tp_world_size() == 2 and stored_share(made.model) < 0.3
        theirs = accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
        assert spectp.hf.Accelerator(parallelism_config=theirs).pg.mesh.dp_replicate == 2
        with pytest.raises(spectp.ShardError, match="multiply to 2, but there are 4"):
            trainer(tp_size=2)
        with pytest.raises(spectp.ShardError, match="tp_degree=2 contradicts"):
            trainer({"tp_degree": 2}, tp_size=4)
        with pytest.raises(spectp.ShardError, match="tp_degree"):
            spectp.hf.Accelerator(tp_degree=3)

    spectp.spawn(run, 4, timeout=120)


def test_trl_reads_a_model_and_its_reference_straight_into_shards(tmp_path):
    (plain := tiny_models.build("LlamaForCausalLM")).save_pretrained(tmp_path)
    vocabulary = {word: n for n, word in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] a b".split())}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, eos_token="[SEP]")
    rows = datasets.Dataset.from_dict({"prompt": ["a"], "chosen": [" a"], "rejected": [" b"]})

    def run():
        def noting(model, **options):
            were_unread.append(all(isinstance(p, DeferredTensor) for p in model.parameters()))
            return spectp.init_module(model, **options)

        were_unread, arguments = [], trl.DPOConfig(tmp_path / "run", use_cpu=True, bf16=False)
        with mock.patch.object(parallelize, "init_module", noting):
            kind = spectp.hf.parallel(trl.DPOTrainer)
            made = kind(
                str(tmp_path), args=arguments, train_dataset=rows, processing_class=tokenizer
            )
        assert were_unread == [True, True]
        for model in (made.model, made.ref_model):
            assert stored_share(model) < 0.6
            torch.testing.assert_close(spectp.full_state_dict(model), plain.state_dict())

    assert trl.DPOTrainer  # imported once, before the forks
    spectp.spawn(run, 2, timeout=120)


@pytest.mark.sweep
def test_accelerate_launch_starts_the_ranks_and_gives_its_layout(tmp_path):
    (tmp_path / "config.yaml").write_text(
        """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_port: 0
parallelism_config: {parallelism_config_tp_size: 2}
""".replace("port: 0", f"port: {spectp.launcher.processes._free_port()}")
    )
    (tmp_path / "train.py").write_text("""
import torch, spectp
accelerator = spectp.hf.Accelerator(zero_stage=3)  # which alone would mean two data ranks
model = accelerator.prepare(torch.nn.Linear(4, 6))
accelerator.backward(model(torch.ones(2, 4)).sum())
own = spectp.local_tensor(model.weight.grad)
accelerator.print("found", accelerator.pg.tp_world_size(), own.numel())
""")
    command = "-m accelerate.commands.launch --config_file config.yaml train.py".split()
    done = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert "found 2 12" in done.stdout, done.stderr
