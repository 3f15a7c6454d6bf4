"""The strategies for Lightning's Trainer and for Fabric, against one process."""

import subprocess
import sys

import lightning
import pytest
import tiny_models
import torch
import torchmetrics
from frameworks import (
    ALONE,
    BOTH,
    DATA,
    Mesh,
    assert_like_one_process,
    assert_shared_out,
    assert_spread,
    on_meshes,
    run_on,
    weights,
)
from torch.utils.data import DataLoader, DistributedSampler

import spectp

IDS = tiny_models.text_batch(16)["input_ids"]
assert spectp.lightning.Strategy and spectp.lightning.FabricStrategy  # imported before the forks


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
        self.rows = torchmetrics.SumMetric()

    def forward(self, ids):
        return self.model(ids).logits[:, 0]

    def training_step(self, ids):
        self.log("loss", loss := self.model(ids, labels=ids).loss, sync_dist=True)
        return loss

    def validation_step(self, ids):
        self.rows.update(len(ids))
        self.log_dict(
            {"held out": self.model(ids, labels=ids).loss, "rows": self.rows}, sync_dist=True
        )
        self.log("summed", float(len(ids)), reduce_fx="sum", sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def launched(mesh, kind):
    if mesh is ALONE:
        return {"accelerator": "cpu"}
    return {
        "accelerator": "cpu",
        "devices": mesh.tp * mesh.cp * mesh.dp,
        "strategy": kind(**mesh.options),
    }


def fit(mesh, folder, resume=None, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / str(mesh), "{epoch}", "held out", save_top_k=2
    )
    trainer = lightning.Trainer(
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        **launched(mesh, spectp.lightning.Strategy),
        **options,
    )
    model, loader = Module(), DataLoader(IDS, 4 // mesh.dp)
    # Lightning shuffles the training rows whenever it deals them out.
    shuffled = DataLoader(IDS, 4, sampler=DistributedSampler(IDS, 1, 0)) if mesh.dp == 1 else loader
    trainer.fit(model, shuffled, loader, ckpt_path=resume)
    assert_spread(model, mesh), assert_shared_out(trainer.optimizers[0], mesh)
    loss, (metrics,) = (
        trainer.callback_metrics["loss"],
        trainer.validate(model, loader, verbose=False),
    )
    own = torch.cat(trainer.predict(model, DataLoader(IDS[:5], 1)))
    return loss, metrics, own[:: 2 // mesh.dp].float(), weights(model)


@on_meshes(BOTH)
def test_the_trainer(mesh, tmp_path):
    found = assert_like_one_process(mesh, lambda mesh: fit(mesh, tmp_path))
    plain = Module.load_from_checkpoint(tmp_path / str(mesh) / "epoch=1.ckpt")
    torch.testing.assert_close(weights(plain), found[-1])
    first = tmp_path / str(mesh) / "epoch=0.ckpt"
    resumed = run_on(DATA[2], lambda mesh: fit(mesh, tmp_path / "again", first))
    torch.testing.assert_close(resumed, found, rtol=1e-3, atol=1e-4)


@on_meshes()
def test_mixed_precision(mesh, tmp_path):
    assert_like_one_process(mesh, lambda mesh: fit(mesh, tmp_path, precision="bf16-mixed"), 0.1)


def fit_with_fabric(mesh, folder, resume=None):
    fabric = lightning.Fabric(**launched(mesh, spectp.lightning.FabricStrategy))
    fabric.launch()
    model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3))
    loader = fabric.setup_dataloaders(DataLoader(IDS, 4 // mesh.dp))
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if resume:
        fabric.load(resume, state)
    while state["epoch"] < 2:
        for number, ids in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=number % 2 == 0):
                fabric.backward(loss := model(ids, labels=ids).loss)
            if number % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.5)
                optimizer.step(), optimizer.zero_grad()
        state["epoch"] += 1
        fabric.save(folder / f"{mesh}-{state['epoch']}.ckpt", state)
    assert_spread(model, mesh), assert_shared_out(optimizer, mesh)
    assert fabric.all_gather(loss).numel() == mesh.dp
    return fabric.all_reduce(loss.detach()), weights(model)


@on_meshes(Mesh(2, 2, 2))
def test_fabric(mesh, tmp_path):
    found = assert_like_one_process(mesh, lambda mesh: fit_with_fabric(mesh, tmp_path))
    first = tmp_path / f"{mesh}-1.ckpt"
    resumed = run_on(DATA[3], lambda mesh: fit_with_fabric(mesh, tmp_path / "again", first))
    torch.testing.assert_close(resumed, found, rtol=1e-3, atol=1e-4)


SCRIPT = """
import sys, lightning, spectp, torch

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.example_input_array = torch.nn.Linear(8, 8), torch.ones(1, 8)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, x):
        assert spectp.local_tensor(self.layer.weight).numel() == 32
        return self(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

strategy, model = spectp.lightning.Strategy(start_method=sys.argv[1]), Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 8)))
torch.testing.assert_close(spectp.full_tensor(model.layer.weight), Module().layer.weight - 1)
"""


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["fork", "popen", "torchrun"])
def test_launching(way, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, script, "popen"] if way == "torchrun" else [script, way]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True, timeout=300)
