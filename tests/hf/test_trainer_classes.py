"""`spectp.hf.parallel` on subclasses, unusual data and checkpoints, against the stock classes."""

import peft
import pytest
import tiny_models
import torch
import transformers
from frameworks import (
    ALONE,
    DATA,
    TENSOR,
    Mesh,
    assert_like_one_process,
    assert_shared_out,
    assert_spread,
    on_meshes,
    run_on,
    weights,
)
from helpers import is_split
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import spectp
from spectp.cli import main

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def llama(**options):
    return tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, **options)


def rows(count, seed=0):
    """Of unequal lengths."""
    ids = tiny_models.text_batch(count, 9, seed)["input_ids"]
    return [
        {"input_ids": row[: 3 + i % 7], "labels": row[: 3 + i % 7]} for i, row in enumerate(ids)
    ]


def padded(some):
    ids = [row["input_ids"] for row in some]
    labels = pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def packed(some):
    ids = torch.cat([row["input_ids"] for row in some]).unsqueeze(0)
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in some]).unsqueeze(0)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def trainer_for(mesh, folder, model, kind=transformers.Trainer, options=(), batch=4, **arguments):
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    settings = (
        transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    )
    defaults = {
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "num_train_epochs": 1,
        "logging_steps": 1,
    }
    defaults |= {"per_device_eval_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    arguments = settings(
        folder / str(mesh),
        per_device_train_batch_size=batch // mesh.dp,
        use_cpu=True,
        **defaults | arguments,
    )
    options = {"train_dataset": rows(9), "data_collator": padded} | dict(options)
    if mesh is ALONE:
        return kind(model, arguments, **options)
    return spectp.hf.parallel(kind)(model, arguments, **options, **mesh.options)


def outcome(trainer, mesh):
    assert_spread(trainer.model, mesh)
    timings = ("runtime", "second", "time")
    lines = trainer.state.log_history
    logs = [{k: float(v) for k, v in line.items() if not k.endswith(timings)} for line in lines]
    return logs, weights(trainer.model)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])
        loss = loss + 0.01 * model.get_input_embeddings().weight.square().sum()
        return (loss, outputs) if return_outputs else loss


def predictions(found):
    return {"sum": float(found.predictions.clip(0).sum()), "rows": len(found.label_ids)}


@on_meshes(Mesh(1, 3, 2))
def test_a_subclass_on_rows_that_do_not_come_out_even(mesh, tmp_path):
    def job(mesh):
        collated = []
        options = {
            "train_dataset": rows(13),
            "eval_dataset": rows(7, 1),
            "compute_metrics": predictions,
        }
        options |= {"data_collator": lambda some: collated.extend(some) or padded(some)}
        options |= {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
        arguments = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "batch": 6}
        arguments |= {"include_num_input_tokens_seen": "non_padding"}
        arguments |= {"train_sampling_strategy": "group_by_length", "eval_strategy": "epoch"}
        trainer = trainer_for(mesh, tmp_path, llama(), OwnLoss, options, **arguments)
        trainer.train()
        assert len(collated) <= 2 * (13 + 7) / mesh.dp + 10
        assert_shared_out(trainer.optimizer, mesh)
        return outcome(trainer, mesh)

    assert assert_like_one_process(mesh, job)[0][-1]["total_flos"] > 0


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(11))


@on_meshes(DATA[1])
def test_a_stream_of_packed_text(mesh, tmp_path):
    def job(mesh):
        options = {"train_dataset": Stream(), "eval_dataset": Stream(), "data_collator": packed}
        arguments = {"max_steps": 5, "accelerator_config": {"dispatch_batches": False}}
        arguments |= {"activation_checkpointing": True, "per_device_eval_batch_size": 1}
        trainer = trainer_for(mesh, tmp_path, llama(), options=options, **arguments)
        trainer.train()
        assert trainer.evaluation_loop(trainer.get_eval_dataloader(), "").num_samples == 11
        trainer.evaluate()
        return outcome(trainer, mesh)

    assert_like_one_process(mesh, job)


@on_meshes(DATA[3])
def test_seq2seq_generates_to_unequal_lengths(mesh, tmp_path):
    def job(mesh):
        model = tiny_models.build(
            "BartForConditionalGeneration", encoder_layers=1, decoder_layers=1
        )
        generate = model.generate
        model.generate = lambda input_ids, **options: generate(
            input_ids,
            **options | {"max_length": input_ids.shape[1], "min_length": input_ids.shape[1]},
        )
        options = {"eval_dataset": rows(5, 1), "compute_metrics": predictions}
        kind, arguments = transformers.Seq2SeqTrainer, {"predict_with_generate": True}
        trainer = trainer_for(mesh, tmp_path, model, kind, options, **arguments)
        trainer.train()
        trainer.evaluate()
        return outcome(trainer, mesh), torch.tensor(trainer.predict(rows(5, 2)).predictions)

    assert_like_one_process(mesh, job)


class Averaging(torch.optim.SGD):
    """Shows other weights after `eval()`, as schedule-free optimizers do."""

    is_showing = False

    @torch.no_grad()
    def train(self, mode=True):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if mode == self.is_showing:
                parameter.mul_(2.0 if mode else 0.5)
        self.is_showing = not mode

    def eval(self):
        self.train(False)


@on_meshes(DATA[2])
def test_a_given_optimizer_keeps_its_methods_and_its_scheduler(mesh, tmp_path):
    def job(mesh):
        optimizer = Averaging((model := llama()).parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        options = {"optimizers": (optimizer, scheduler), "eval_dataset": rows(3, 1)}
        trainer = trainer_for(mesh, tmp_path, model, options=options, eval_strategy="steps")
        trainer.train()
        assert_shared_out(optimizer, mesh)
        return outcome(trainer, mesh), optimizer.is_showing

    assert_like_one_process(mesh, job)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(), nn.Linear(32, 8), nn.BatchNorm1d(8))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(logits := self.layers(x), labels), logits


def test_each_data_rank_has_its_own_dropout_and_all_evaluate_alike(tmp_path):
    def job(mesh):
        model, masks = Normed(), []
        model.layers[0].register_forward_hook(lambda *call: masks.append(call[-1].tolist()))
        same = [{"x": torch.ones(32), "labels": 1}] * 8
        options = {"train_dataset": same, "data_collator": None}
        spectp.init_module(model.layers, pg=spectp.ProcessGroup(2), mode="col")
        trainer = trainer_for(mesh, tmp_path, model, options=options)
        masks.clear()
        trainer.train()
        first, second, third, fourth = trainer.pg.everyone.exchange_json("masks", masks)
        assert first == second != third == fourth
        logits = trainer.predict(same).predictions
        assert (logits == logits[0]).all()

    run_on(Mesh(2, 2), job)


@pytest.mark.parametrize("option", ["bf16", pytest.param("torch_compile", marks=pytest.mark.sweep)])
@on_meshes(Mesh(2, 2, 2))
def test_mixed_precision_and_compiling(mesh, option, tmp_path):
    def job(mesh):
        arguments = {"bf16": True} if option == "bf16" else {"torch_compile_backend": "aot_eager"}
        options = {"train_dataset": [rows(9)[6]] * 8}
        trainer = trainer_for(mesh, tmp_path, llama(), options=options, optim="sgd", **arguments)
        trainer.train()
        assert (option == "bf16") != bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return outcome(trainer, mesh)

    torch._dynamo.utils.counters.clear()
    assert_like_one_process(mesh, job, 3e-2 if option == "bf16" else 1e-3)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_checkpoint_opens_everywhere(is_adapted, tmp_path, capsys):
    llama(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained

    def job(mesh):
        model, config = load(base), peft.LoraConfig(r=2, init_lora_weights=False)
        model = peft.get_peft_model(model, config) if is_adapted else model
        trainer_for(mesh, tmp_path, model, save_strategy="epoch").train()
        ours = spectp.hf.from_pretrained(folder)
        assert_spread(ours, TENSOR)
        with torch.no_grad():
            return model.eval()(ids).logits, ours(ids).logits

    folder, ids = tmp_path / str(DATA[3]) / "checkpoint-3", torch.tensor([[4, 5, 6]])
    trained, loaded = run_on(DATA[3], job)
    assert main(["checkpoint", "export", str(folder), str(tmp_path / "plain")]) == 0
    opened = [load(tmp_path / "plain")]
    if is_adapted:
        opened.append(peft.PeftModel.from_pretrained(load(base), folder))
        assert spectp.checkpoint.inspect(folder)["elements"] < 1000
    for logits in (loaded, *(model(ids).logits for model in opened)):
        torch.testing.assert_close(logits, trained)


def test_a_stock_checkpoint_and_one_of_the_first_release_resume(tmp_path):
    def job(mesh, resume=None):
        torch.manual_seed(0)
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))
        trainer = trainer_for(mesh, tmp_path, model, save_strategy="steps", save_steps=1)
        if mesh == TENSOR:  # as the first release saved: all of the model, and nothing else
            trainer.save_model = lambda folder, **_: spectp.checkpoint.save(
                folder,
                model,
                trainer.optimizer,
                extra={"scheduler": trainer.lr_scheduler.state_dict()},
            )
        trainer.train(resume and str(tmp_path / str(resume) / "checkpoint-1"))
        return weights(model)

    expected = run_on(ALONE, job)
    run_on(TENSOR, job)
    for source in (ALONE, TENSOR):
        resumed = run_on(DATA[1], lambda mesh, source=source: job(mesh, source))
        torch.testing.assert_close(resumed, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_sentence_transformers_saves_and_resumes(tmp_path):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.evaluation import EmbeddingSimilarityEvaluator
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "base")
    tiny_models.build("BertModel").save_pretrained(tmp_path / "base")
    pairs = {"anchor": ["a b", "c", "d e f", "g"] * 2, "positive": ["b", "c d", "f", "h a"] * 2}

    def job(mesh, *resume):
        model = st.SentenceTransformer(str(tmp_path / "base"))
        arguments = st.SentenceTransformerTrainingArguments(
            str(tmp_path / "run"),
            per_device_train_batch_size=4,
            max_steps=2,
            save_steps=1,
            learning_rate=1e-2,
            adam_epsilon=1e-3,
            use_cpu=True,
            disable_tqdm=True,
        )
        data, loss = datasets.Dataset.from_dict(pairs), MultipleNegativesRankingLoss(model)
        kind = spectp.hf.parallel(st.SentenceTransformerTrainer)
        evaluator = EmbeddingSimilarityEvaluator(*pairs.values(), [0.1, 0.5, 0.9, 0.3] * 2)
        trainer = kind(model, arguments, data, loss=loss, evaluator=evaluator, **mesh.options)
        trainer.train(*resume)
        scores = trainer.evaluate()["eval_pearson_cosine"], evaluator(model)["pearson_cosine"]
        opened = st.SentenceTransformer(str(tmp_path / "run" / "checkpoint-2"))
        assert scores == pytest.approx([evaluator(opened)["pearson_cosine"]] * 2, abs=1e-3)
        assert any(map(is_split, model.parameters()))
        return weights(model)

    unbroken = run_on(TENSOR, job)
    resumed = run_on(TENSOR, lambda mesh: job(mesh, str(tmp_path / "run" / "checkpoint-1")))
    torch.testing.assert_close(resumed, unbroken)
    opened = st.SentenceTransformer(str(tmp_path / "run" / "checkpoint-2"))
    torch.testing.assert_close(weights(opened), unbroken)
