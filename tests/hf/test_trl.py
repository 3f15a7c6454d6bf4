"""TRL's trainers through `spectp.hf.parallel`, against the stock ones in one process."""

import random
from functools import partial

import datasets
import peft
import pytest
import tiny_models
import tokenizers
import torch
import transformers
import trl
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from frameworks import (
    ALONE,
    BOTH,
    DATA,
    TENSOR,
    Mesh,
    assert_like_one_process,
    assert_spread,
    on_meshes,
    run_on,
    weights,
)
from helpers import each
from quantizers import held_bytes

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, tiny_models.VOCABULARY))]
TRAINERS = {name: getattr(trl, f"{name}Trainer") for name in ("SFT", "DPO", "Reward", "GRPO")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders of two tiny language models, one with experts, and of a tiny reward model."""
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    folders = {}
    kinds = "LlamaForCausalLM", "MixtralForCausalLM", "LlamaForSequenceClassification"
    for name, kind in zip(("policy", "experts", "judge"), kinds, strict=True):
        folders[name] = str(tmp_path_factory.mktemp(name))
        options = {"num_hidden_layers": 1, "num_labels": 1, "initializer_range": 0.2}
        tiny_models.build(kind, **options).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


def texts(columns, count, length=None):
    draw = random.Random(count)
    return datasets.Dataset.from_dict(
        {
            column: [
                " " + " ".join(draw.choices(WORDS[3:], k=length or draw.randint(2, 6)))
                for _ in range(count)
            ]
            for column in columns.split()
        }
    )


def train(name, mesh, folder, model, is_adapted, columns, options=(), **arguments):
    arguments = {
        "logging_steps": 1,
        "learning_rate": 0.05,
        "optim": "sgd",
        "num_train_epochs": 1,
    } | arguments
    arguments = {
        "per_device_train_batch_size": 4 // mesh.dp,
        "per_device_eval_batch_size": 2,
    } | arguments
    config = getattr(trl, f"{name}Config")(
        folder / str(mesh),
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
        eval_strategy="epoch",
        **arguments,
    )
    options = {"train_dataset": texts(columns, 9), "eval_dataset": texts(columns, 5)} | dict(
        options
    )
    task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
    options["peft_config"] = (
        peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj", "v_proj"])
        if is_adapted
        else None
    )
    kind = TRAINERS[name] if mesh is ALONE else spectp.hf.parallel(TRAINERS[name])
    trainer = kind(model, args=config, **options, **({} if mesh is ALONE else mesh.options))
    trainer.train()
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    for one in (trainer.model, *others):
        if isinstance(one, torch.nn.Module) and not getattr(one, "is_quantized", False):
            assert_spread(one, mesh)
    keys = ("loss", "grad_norm", "eval_loss", "num_tokens", "mean_token_accuracy", "reward")
    logs = [
        {key: float(line[key]) for key in keys if key in line} for line in trainer.state.log_history
    ]
    return logs, weights(trainer.model)


@each("is_adapted", [False, True], swept=[False])
@on_meshes(BOTH)
def test_sft(mesh, is_adapted, models, tmp_path):
    arguments = tmp_path, models["policy"], is_adapted, "prompt completion"
    assert_like_one_process(mesh, lambda mesh: train("SFT", mesh, *arguments))


@each("name", ["SFT", "DPO", "GRPO"], swept=["DPO", "GRPO"])
def test_no_step_gathers_the_head(name, models, tmp_path):
    columns = {"SFT": "prompt completion", "DPO": "prompt chosen rejected", "GRPO": "prompt"}[name]
    options, arguments = {}, {"max_steps": 1}
    if name == "GRPO":
        options = {"reward_funcs": lambda completions, **_: [len(one) % 7 for one in completions]}
        arguments = {"max_steps": 1, "num_generations": 2, "max_completion_length": 2}

    def job(mesh):
        with spectp.record_fallbacks() as fallbacks:
            found = train(
                name, mesh, tmp_path, models["policy"], False, columns, options, **arguments
            )
        assert not [one for one in fallbacks if "trl/trainer/utils" in one.location]
        return found

    assert_like_one_process(TENSOR, job)


@each("is_adapted", [False, True], swept=[False])
@on_meshes(DATA[3])
def test_dpo(mesh, is_adapted, models, tmp_path):
    arguments = tmp_path, models["policy"], is_adapted, "prompt chosen rejected"
    assert_like_one_process(mesh, lambda mesh: train("DPO", mesh, *arguments))


@each("is_adapted", [False, True], swept=[True])
@on_meshes(Mesh(2, 2, 1))
def test_reward(mesh, is_adapted, models, tmp_path):
    arguments = tmp_path, models["judge"], is_adapted, "chosen rejected"
    assert_like_one_process(mesh, lambda mesh: train("Reward", mesh, *arguments))


@each("is_adapted", [False, True], swept=[True])
@on_meshes()
def test_grpo(mesh, is_adapted, models, tmp_path):
    """Each data rank samples by itself, so here the completions follow from the row's place."""

    def job(mesh):
        model = transformers.AutoModelForCausalLM.from_pretrained(models["policy"])
        generate = model.generate

        def steered(input_ids, **options):
            first = spectp.ProcessGroup(mesh.tp, mesh.dp, cp_degree=mesh.cp).dp_local_rank() * len(
                input_ids
            )
            places = torch.arange(first, first + len(input_ids)).unsqueeze(1)
            steer = lambda ids, scores: scores.scatter(1, 5 + places + ids.shape[1], 1e4)  # noqa: E731
            return generate(input_ids, **options, logits_processor=[steer])

        model.generate = steered
        options = {"reward_funcs": models["judge"]}
        options |= {name: texts("prompt", 4, 4) for name in ("train_dataset", "eval_dataset")}
        arguments = {"num_generations": 4, "max_completion_length": 3, "beta": 0.1}
        arguments |= {"per_device_eval_batch_size": 4 // mesh.dp}
        return train("GRPO", mesh, tmp_path, model, is_adapted, "prompt", options, **arguments)

    assert_like_one_process(mesh, job)


def test_grpo_samples_what_one_process_does_on_tensor_ranks(models, tmp_path):
    options = {"reward_funcs": lambda completions, **_: [len(text) % 7 for text in completions]}
    arguments = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2}
    job = tmp_path, models["policy"], True, "prompt", options
    assert_like_one_process(TENSOR, lambda mesh: train("GRPO", mesh, *job, **arguments))


@each("name", ["SFT", "DPO"], swept=["SFT", "DPO"])
def test_expert_ranks(name, models, tmp_path):
    columns = "prompt completion" if name == "SFT" else "prompt chosen rejected"
    job = tmp_path, models["experts"], False, columns
    mesh, arguments = Mesh(1, 4, 3, ep=2), {"router_aux_loss_coef": 0.0}
    assert_like_one_process(mesh, lambda mesh: train(name, mesh, *job, **arguments))


@pytest.mark.sweep
def test_grpo_on_expert_ranks_with_a_dense_reward_model(models, tmp_path):
    options = {"reward_funcs": models["judge"]}
    arguments = {"num_generations": 2, "max_completion_length": 6, "max_steps": 2, "beta": 0.1}
    job = tmp_path, models["experts"], False, "prompt", options
    logs, _ = run_on(Mesh(1, 2, 3, ep=2), lambda mesh: train("GRPO", mesh, *job, **arguments))
    assert 0 < logs[1]["grad_norm"] < 100


def test_qlora_on_quantised_experts(models, tmp_path):
    def job(mesh):
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load = transformers.AutoModelForCausalLM.from_pretrained
        if mesh is not ALONE:
            pg = spectp.ProcessGroup(ep_degree=mesh.ep)
            load = partial(spectp.hf.from_pretrained, pg=pg, zero_stage=mesh.stage)
        model = load(models["experts"], quantization_config=config)
        experts = model.model.layers[0].mlp.experts
        for name in "gate_up_proj", "down_proj":
            replace_parameter_4bit(experts, name, compress_statistics=True)
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # that kernel evaluates in bfloat16
        held = held_bytes(experts) * mesh.ep
        found = train(
            "SFT", mesh, tmp_path, model, True, "prompt completion", router_aux_loss_coef=0.0
        )
        return found[0], {name: one for name, one in found[1].items() if "lora" in name}, held

    (*ours, held), (*theirs, whole) = (run_on(mesh, job) for mesh in (Mesh(1, 2, 3, ep=2), ALONE))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=2e-3)  # TRL keeps adapters in bfloat16
    assert held < 1.15 * whole
