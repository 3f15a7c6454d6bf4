"""spectp.hf.Trainer against the stock one in one process, at the same global batch."""

import pytest
import tiny_models
import torch
import transformers
from helpers import assert_same_weights, stored_share

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
GLOBAL_BATCH = 6


def dataset(size, seed):
    """Rows with unequal numbers of targets, so that a mean of the ranks' means would be wrong."""
    ids = tiny_models.text_batch(size, 8, seed)["input_ids"]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < i % 6, -100)}
        for i, row in enumerate(ids)
    ]


def accuracy(prediction):
    return {
        "accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean(),
        "rows": len(prediction.label_ids),
    }


def run(name, folder, mesh=None, resume=None, lora=False, dropout=0.0):
    """`mesh` is (tensor ranks, data ranks, ZeRO stage), or None for the stock Trainer."""
    model = tiny_models.build(name, num_hidden_layers=1, dropout=dropout)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=GLOBAL_BATCH // (mesh[1] if mesh else 1),
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="epoch",
        save_steps=2,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=not mesh,
    )
    options = {
        "train_dataset": dataset(31, 0),
        "eval_dataset": dataset(11, 1),
        "compute_metrics": accuracy,
    }
    options |= {"tp_degree": mesh[0], "zero_stage": mesh[2]} if mesh else {}
    trainer = (spectp.hf.Trainer if mesh else transformers.Trainer)(model, arguments, **options)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    keys = ("loss", "grad_norm", "eval_loss", "eval_accuracy", "eval_rows")
    history = [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]
    return history, stored_share(model), trainer.is_world_process_zero()


def on_mesh(name, folder, mesh, **options):
    count = mesh[0] * mesh[1] if mesh else 1
    if mesh is None:
        return run(name, folder, **options)[0]
    found = spectp.spawn(lambda: run(name, folder, mesh, **options), count, timeout=300, threads=1)
    assert [one[2] for one in found] == [True] + [False] * (count - 1)
    assert found[0][1] < 1 / (count if mesh[2] == 3 else mesh[0]) + 0.12
    return found[0][0]


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("LlamaForCausalLM", (2, 2, 0)),
        ("LlamaForCausalLM", (1, 3, 1)),
        pytest.param("BertForMaskedLM", (2, 2, 2), marks=pytest.mark.sweep),
        ("BertForMaskedLM", (2, 2, 3)),
    ],
)
def test_losses_metrics_and_weights_equal_the_stock_trainer_s(name, mesh, tmp_path):
    ours = on_mesh(name, tmp_path / "ours", mesh)
    resumed = on_mesh(
        name, tmp_path / "again", (1, 2, 2), resume=str(tmp_path / "ours" / "checkpoint-4")
    )
    assert ours == pytest.approx(on_mesh(name, tmp_path / "stock", None), rel=1e-3)
    assert resumed == pytest.approx(ours, rel=1e-3)
    opened = [
        getattr(transformers, name).from_pretrained(tmp_path / one / "final")
        for one in ("ours", "stock")
    ]
    assert_same_weights(*opened, floor=1e-4)


@pytest.mark.sweep
def test_lora_with_dropout_resumed_on_more_ranks(tmp_path):
    import peft

    options = {"name": "LlamaForCausalLM", "lora": True, "dropout": 0.1}
    ours = on_mesh(folder=tmp_path / "ours", mesh=(2, 1, 0), **options)
    resumed = on_mesh(
        folder=tmp_path / "again",
        mesh=(3, 1, 0),
        resume=str(tmp_path / "ours" / "checkpoint-2"),
        **options,
    )
    assert ours == pytest.approx(on_mesh(folder=tmp_path / "stock", mesh=None, **options), rel=1e-3)
    assert resumed == pytest.approx(ours, rel=1e-3)
    base = [tiny_models.build("LlamaForCausalLM", num_hidden_layers=1) for _ in range(2)]
    opened = map(
        peft.PeftModel.from_pretrained,
        base,
        (tmp_path / "again" / "final", tmp_path / "stock" / "final"),
    )
    assert_same_weights(*opened, floor=1e-4)


def test_a_stage_alone_means_data_ranks_and_bf16_halves_what_they_gather(tmp_path):
    def job(bf16, **options):
        model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            max_steps=2,
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = dataset(8, 0)
        trainer = spectp.hf.Trainer(model, arguments, train_dataset=rows, zero_stage=3, **options)
        with spectp.record_collectives() as records:
            loss = trainer.train().training_loss
        assert trainer.pg.dp_world_size() == 2 and stored_share(model) < 0.51
        return loss, sum(record.nbytes for record in records if record.kind == "all_gather")

    jobs = lambda: job(False), lambda: job(True), lambda: job(False, compute_dtype=torch.bfloat16)
    (loss, gathered), *others = (spectp.spawn(one, 2, timeout=200, threads=1)[0] for one in jobs)
    for other in others:
        assert other == pytest.approx((loss, gathered / 2), rel=0.02)


def test_a_renamed_private_method_is_noticed_when_the_class_is_made(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(spectp.ShardError, match="overrides _save_rng_state, which"):
        spectp.hf.parallel(type("Mine", (transformers.Trainer,), {}))
