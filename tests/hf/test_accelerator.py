"""`spectp.hf.Accelerator` against accelerate's own in one process."""

import accelerate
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
from helpers import mlp, rank
from torch.utils.data import DataLoader

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def accelerator_for(mesh, **options):
    if mesh is ALONE:
        return accelerate.Accelerator(cpu=True, **options)
    return spectp.hf.Accelerator(**mesh.options, **options)


def fit(mesh, folder, epochs=(0, 1), **options):
    accelerator = accelerator_for(mesh, gradient_accumulation_steps=2, **options)
    model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    ticks = accelerator.num_processes  # as in accelerate's examples
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step / ticks))
    ids = tiny_models.text_batch(16)["input_ids"]
    loaders = DataLoader(ids, 4 // mesh.dp), DataLoader(ids[:7], 2)
    optimizer, model, scheduler, training, held_out = accelerator.prepare(
        optimizer, model, scheduler, *loaders
    )
    if epochs[0]:
        accelerator.load_state(folder / "state")
    norms = []
    for epoch in epochs:
        for batch in training:
            with accelerator.accumulate(model), spectp.record_collectives() as records:
                with accelerator.autocast():
                    loss = model(batch, labels=batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            is_quiet = mesh.dp == 1 or (mesh.stage < 2 and not accelerator.sync_gradients)
            assert is_quiet != any(record.axis.startswith("dp") for record in records)
            crosses = any(record.axis == "dp_replicate" for record in records)
            assert crosses == (mesh.copies > 1 and accelerator.sync_gradients)
        if not epoch and mesh is not ALONE:
            accelerator.save_state(folder / "state")
    assert_spread(model, mesh), assert_shared_out(optimizer, mesh)
    logits = [accelerator.gather_for_metrics(model(batch).logits[:, 0]) for batch in held_out]
    texts = [
        text for batch in held_out for text in accelerator.gather_for_metrics([*map(str, batch)])
    ]
    assert texts == [*map(str, ids[:7])]
    assert accelerator.reduce(torch.tensor(1 / mesh.dp)) == 1
    assert type(accelerator.unwrap_model(model)) is transformers.LlamaForCausalLM
    accelerator.save_model(model, folder / str(mesh))
    return norms[-2:], scheduler.get_last_lr(), torch.cat(logits).detach(), weights(model)


@on_meshes(Mesh(2, 2, 1))
def test_a_training_script(mesh, tmp_path):
    found = assert_like_one_process(mesh, lambda mesh: fit(mesh, tmp_path))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(mesh))
    torch.testing.assert_close(weights(saved), found[-1])
    resumed = run_on(DATA[3], lambda mesh: fit(mesh, tmp_path, epochs=[1]))
    if mesh.dp == 2:  # else the scheduler counts in other ticks
        torch.testing.assert_close(resumed, found, rtol=1e-3, atol=1e-4)
    else:
        torch.testing.assert_close(resumed[0][0], found[0][0], rtol=1e-3, atol=1e-4)


@on_meshes()
def test_mixed_precision(mesh, tmp_path):
    assert_like_one_process(
        mesh, lambda mesh: fit(mesh, tmp_path, [0], mixed_precision="bf16"), 0.1
    )


def test_two_models_with_an_optimizer_each_and_a_shuffled_loader(tmp_path):
    def job(mesh):
        accelerator = accelerator_for(mesh)
        torch.manual_seed(0)
        models = accelerator.prepare(mlp(), mlp())
        optimizers = [accelerator.prepare(torch.optim.Adam(model.parameters())) for model in models]
        loader = accelerator.prepare(DataLoader(torch.randn(8, 6), 2, shuffle=True))
        torch.manual_seed(rank())

        def train():
            for batch in loader:
                accelerator.backward(models[1](models[0](batch)).sin().sum())
                for optimizer in optimizers:
                    optimizer.step(), optimizer.zero_grad()
            return [weights(model) for model in models]

        train()
        accelerator.save_state(tmp_path)
        expected = train()
        accelerator.load_state(tmp_path)
        torch.testing.assert_close(train(), expected)
        with accelerator.split_between_processes([1, 2, 3]) as own:
            assert own == [1, 2, 3]

    run_on(TENSOR, job)
