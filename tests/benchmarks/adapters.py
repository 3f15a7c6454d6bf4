"""What a training step costs through each framework, against a loop written by hand.

All of them train one model of SmolLM2-135M's shape, in turns, a few steps at a time.
"""

import itertools
import statistics
import sys
import tempfile
import time

import common
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import spectp

STEPS, ROUNDS = 3, 5
LAYOUTS = {"2 tensor ranks": (2, 0), "2 data ranks, ZeRO-3": (1, 3)}
ROWS = [{"input_ids": row, "labels": row} for row in common.token_batch(2 * STEPS, 128)]


def by_hand(model, optimizer, mesh, rows):
    sampler = spectp.DataSampler(ROWS, spectp.ProcessGroup(mesh["tp_degree"]))
    for batch in DataLoader(ROWS, rows, sampler=sampler):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()


def with_trainer(model, optimizer, mesh, rows):
    options = {"per_device_train_batch_size": rows, "max_steps": STEPS, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **options)
        options = {"train_dataset": ROWS, "optimizers": (optimizer, None)}
        trainer = spectp.hf.Trainer(model, arguments, **options, **mesh)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()


def with_accelerate(model, optimizer, mesh, rows):
    accelerator = spectp.hf.Accelerator(**mesh)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, rows))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()


def with_lightning(model, optimizer, mesh, rows):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer

    (module := Module()).model = model
    options = {"accelerator": "cpu", "devices": 2, "barebones": True, "gradient_clip_val": 1.0}
    strategy = spectp.lightning.Strategy(**mesh)
    lightning.Trainer(strategy=strategy, max_epochs=1, **options).fit(
        module, DataLoader(ROWS, rows)
    )
    optimizer.zero_grad()


def with_fabric(model, optimizer, mesh, rows):
    strategy = spectp.lightning.FabricStrategy(**mesh)
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    model, optimizer = fabric.setup(model, optimizer)
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, rows)):
        fabric.backward(model(**batch).loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step(), optimizer.zero_grad()


LOOPS = {
    "by hand": by_hand,
    "Trainer": with_trainer,
    "Accelerator": with_accelerate,
    "Lightning": with_lightning,
    "Fabric": with_fabric,
}


def race(tp_degree, zero_stage):
    """Each loop's median time from the end of one step to the end of the next."""
    sizes = {"intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = common.llama(30, 576, vocab_size=49152, tie_word_embeddings=True, **sizes).train()
    model.config.use_cache = False
    spectp.zero.ShardedModel(model) if zero_stage else common.sharded(model)
    optimizer, ends = torch.optim.AdamW(model.parameters(), lr=1e-5), []
    optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    seconds = {name: [] for name in LOOPS}
    for _ in range(ROUNDS):
        for name, loop in LOOPS.items():
            ends.clear()
            loop(model, optimizer, {"tp_degree": tp_degree, "zero_stage": zero_stage}, tp_degree)
            assert len(ends) == STEPS
            seconds[name] += [end - start for start, end in itertools.pairwise(ends)]
    return {name: statistics.median(times) for name, times in seconds.items()}


if __name__ == "__main__":
    ROUNDS = int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    found = []
    for layout, mesh in LAYOUTS.items():
        hand, *others = common.on_ranks(race, *mesh)[0].values()
        found.append([layout, f"{hand * 1000:.0f} ms", *(f"{t / hand - 1:+.1%}" for t in others)])
    common.publish("benchmarks.md", "adapters", common.table(["layout", *LOOPS], found))
