"""TRL's trainers through `spectp.hf.parallel`, against the stock ones in one process."""

import random

import datasets
import peft
import pytest
import tiny_models
import tokenizers
import torch
import transformers
import trl
from frameworks import (
    ALONE,
    BOTH,
    DATA,
    TENSOR,
    Mesh,
    assert_like_one_process,
    assert_spread,
    on_meshes,
    weights,
)
from helpers import each

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, tiny_models.VOCABULARY))]
TRAINERS = {name: getattr(trl, f"{name}Trainer") for name in ("SFT", "DPO", "Reward", "GRPO")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders of a tiny language model and a tiny reward model."""
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    folders = {}
    for name, kind in (("policy", "LlamaForCausalLM"), ("judge", "LlamaForSequenceClassification")):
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
    options["peft_config"] = peft.LoraConfig(task_type=task, r=2) if is_adapted else None
    kind = TRAINERS[name] if mesh is ALONE else spectp.hf.parallel(TRAINERS[name])
    trainer = kind(model, args=config, **options, **({} if mesh is ALONE else mesh.options))
    trainer.train()
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    for one in (trainer.model, *others):
        if isinstance(one, torch.nn.Module):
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
