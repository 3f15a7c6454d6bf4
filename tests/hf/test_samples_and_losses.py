"""Each sample counts once, and with the weight that one process gives it."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from frameworks import ALONE, BOTH, DATA, TENSOR, assert_like_one_process, run_on, weights
from helpers import each
from test_accelerator import accelerator_for
from test_trainer_classes import llama, rows, trainer_for
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Shuffled(IterableDataset):
    """By a generator that nobody can seed."""

    def __iter__(self):
        worker = get_worker_info()
        own = range(worker.id, 21, worker.num_workers) if worker else range(21)
        return iter(random.SystemRandom().sample(own, len(own)))


@each("mesh", [DATA[0], TENSOR, BOTH], swept=[TENSOR, BOTH], ids=str)
def test_a_shuffled_stream_gives_each_sample_once(mesh, tmp_path):
    def job(mesh):
        options = {"train_dataset": Shuffled(), "data_collator": torch.tensor}
        arguments = {"max_steps": 1, "remove_unused_columns": False, "dataloader_num_workers": 2}
        trainer = trainer_for(mesh, tmp_path, llama(), options=options, **arguments)
        accelerator = accelerator_for(mesh)
        pairs = [
            (trainer.accelerator, trainer.get_train_dataloader()),
            (accelerator, accelerator.prepare(DataLoader(Shuffled(), 2))),
        ]
        for owner, loader in pairs:
            seen = torch.cat([owner.gather_for_metrics(batch) for batch in loader]).tolist()
            assert sorted(seen) == list(range(21))
            assert len(set(map(tuple, owner.pg.everyone.exchange_json("seen", seen)))) == 1

    run_on(mesh, job)


def ctc(reduction, scores, labels):
    lengths = torch.full((len(scores),), scores.shape[1]), (labels > 0).sum(1)
    log_probs = scores.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, labels.clamp(min=0), *lengths, reduction=reduction)


def by_token(scores, labels, **options):
    return F.cross_entropy(scores[:, :3].transpose(1, 2), labels, **options)


LOSSES = {
    "ctc mean": lambda *pair: ctc("mean", *pair),
    "ctc sum": lambda *pair: ctc("sum", *pair),
    "class weights": lambda *pair: by_token(*pair, weight=torch.arange(1.0, 6)),
    "sum over rows": lambda *pair: by_token(*pair, reduction="sum") / len(pair[0]),
    "two terms": lambda *pair: by_token(*pair) + 0.3 * pair[0].square().mean(),
}


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loss = nn.Linear(4, 5), loss

    def forward(self, features, labels):
        return {"loss": self.loss(self.layer(features), labels)}


def tagger_trainer(mesh, folder, loss):
    torch.manual_seed(1)
    labels = [[1, -100, -100], [2, 3, 4], [4, 1, -100], [3, -100, -100], [1, 2, 3]]
    data = [{"features": torch.randn(6, 4), "labels": torch.tensor(one)} for one in labels]
    options = {"train_dataset": data, "data_collator": transformers.default_data_collator}
    return trainer_for(mesh, folder, Tagger(loss), options=options, optim="sgd", max_grad_norm=0)


@each("mesh", [DATA[0], DATA[3]], swept=[DATA[3]], ids=str)
def test_ranks_are_weighed_by_what_the_loss_is_a_mean_over(mesh, tmp_path):
    def job(mesh):
        found = {}
        for name, loss in LOSSES.items():
            (trainer := tagger_trainer(mesh, tmp_path, loss)).train()
            norms = [line["grad_norm"] for line in trainer.state.log_history[:-1]]
            found[name] = norms, weights(trainer.model)
        return found

    assert_like_one_process(mesh, job, 1e-4)


def test_a_loss_that_gathers_tensor_ranks_copies_is_refused(tmp_path):
    def gathering(scores, labels):
        own = spectp.full_tensor(scores)
        dist.all_gather([torch.empty_like(own) for _ in range(2)], own.detach())
        return own.mean()

    with pytest.raises(spectp.ShardError, match="for other samples"):
        run_on(TENSOR, lambda mesh: tagger_trainer(mesh, tmp_path, gathering).train())


def test_runs_that_share_a_folder_resume_as_the_latest(tmp_path):
    last = tmp_path / "checkpoint-2"

    def train(mesh, seed, *resume, **arguments):
        model = llama(attention_dropout=0.3)
        nn.init.normal_(model.lm_head.weight, generator=torch.Generator().manual_seed(seed))
        options = {"train_dataset": rows(12)}
        trainer = trainer_for(mesh, tmp_path, model, options=options, **arguments)
        trainer.args.output_dir = str(tmp_path)
        trainer.train(*resume)
        return weights(model)

    def ours(mesh):
        torch.testing.assert_close(train(mesh, 1, str(last)), stock, rtol=1e-3, atol=1e-4)
        trained = train(mesh, 2, max_steps=2, **saving)
        torch.distributed.barrier()
        assert not {"model.safetensors", "optimizer.pt"} & {path.name for path in last.iterdir()}
        torch.testing.assert_close(weights(spectp.hf.from_pretrained(last)), trained)

    saving = {"save_strategy": "steps", "save_steps": 2}
    stock = run_on(ALONE, lambda mesh: train(mesh, 0, **saving))
    run_on(TENSOR, ours)
    stock = run_on(ALONE, lambda mesh: train(mesh, 3, **saving))
    resumed = run_on(TENSOR, lambda mesh: train(mesh, 1, str(last)))
    torch.testing.assert_close(resumed, stock, rtol=1e-3, atol=1e-4)
