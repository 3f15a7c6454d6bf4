"""An Accelerator's save_state and load_state, with hooks, registered objects and loaders."""

import accelerate
import pytest
import torch
import transformers
from frameworks import ALONE, BOTH, DATA, TENSOR, assert_spread, run_on, weights
from helpers import each, is_split, mlp
from test_accelerator import accelerator_for
from test_trainer_classes import llama
from torch.utils.data import DataLoader

import spectp

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Average:
    def __init__(self, model, factor):
        self.shadow = [factor * parameter.detach() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@each("mesh", [DATA[3], TENSOR], swept=[TENSOR], ids=str)
def test_hooks_and_registered_objects(mesh, tmp_path):
    def job(mesh):
        accelerator = accelerator_for(mesh)
        model = accelerator.prepare(llama())
        assert_spread(model, mesh)
        saved, average = weights(model), Average(model, 2)

        def save(models, states, folder):
            if accelerator.is_main_process:
                models[0].save_pretrained(f"{folder}/own")
                states.pop()

        def load(models, folder):
            own = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/own")
            models.pop().load_state_dict({name: 3 * t for name, t in own.state_dict().items()})

        accelerator.register_for_checkpointing(average)
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        accelerator.save_state(tmp_path)
        average.shadow = Average(model, 0).shadow
        accelerator.load_state(tmp_path)
        torch.testing.assert_close(weights(model), {name: 3 * t for name, t in saved.items()})
        assert list(map(is_split, average.shadow)) == list(map(is_split, model.parameters()))
        wholes = list(map(spectp.full_tensor, average.shadow))
        torch.testing.assert_close(wholes, [2 * t for t in saved.values()])

    run_on(mesh, job)


@each("mesh", [TENSOR, DATA[1], BOTH], swept=[BOTH], ids=str)
def test_a_resumed_run_has_the_unbroken_ones_samples_and_dropout(mesh, tmp_path):
    def run(saves_at=None, resumes_at=0):
        accelerate.utils.set_seed(resumes_at, device_specific=False)
        accelerator, seen = accelerator_for(mesh), []
        loader = DataLoader(torch.arange(8 * mesh.dp), 2, shuffle=True)  # 4 steps an epoch
        _, loader = accelerator.prepare(mlp(), loader)
        if step := resumes_at:
            accelerator.load_state(tmp_path)
        while step < 8:
            for batch in accelerator.skip_first_batches(loader, step % 4) if step % 4 else loader:
                seen.append((batch.tolist(), torch.rand(()).item()))
                if (step := step + 1) == saves_at:
                    accelerator.save_state(tmp_path)
        return seen

    def job(_):
        for step in (2, 4, 5):
            assert run(saves_at=step)[step:] == run(resumes_at=step)

    run_on(mesh, job)


def test_a_state_with_its_second_optimizer_in_extra_still_loads(tmp_path):
    def job(mesh):
        accelerator, model = accelerator_for(mesh), mlp()
        optimizers = [torch.optim.SGD(model[n].parameters(), 0.1) for n in (0, 2)]
        accelerator.prepare(model, *optimizers)
        accelerator.save_state(tmp_path)
        optimizers[1].param_groups[0]["lr"] = 0.5
        spectp.checkpoint.save(tmp_path, model, optimizers[0], extra=[optimizers[1].state_dict()])
        optimizers[1].param_groups[0]["lr"] = 0.1
        accelerator.load_state(tmp_path)
        return optimizers[1].param_groups[0]["lr"]

    assert run_on(TENSOR, job) == 0.5


@each("mesh", [TENSOR, DATA[3]], swept=[DATA[3]], ids=str)
def test_the_stock_accelerators_state_resumes(mesh, tmp_path):
    def job(mesh):
        accelerator = accelerator_for(mesh)
        model = llama(tie_word_embeddings=True, attention_dropout=0.3 * is_one_group)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        model, optimizer = accelerator.prepare(model, optimizer)
        ids = torch.arange(8).view(2, 4)

        def step():
            accelerator.backward(model.train()(ids, labels=ids).loss)
            optimizer.step(), optimizer.zero_grad()

        if mesh is ALONE:
            step(), accelerator.save_state(tmp_path)
        else:
            accelerator.load_state(tmp_path)
        step()
        assert_spread(model, mesh)
        return weights(model)

    is_one_group = mesh.dp == 1  # data ranks draw their own dropout
    unbroken = run_on(ALONE, job)
    torch.testing.assert_close(run_on(mesh, job), unbroken, rtol=1e-3, atol=1e-4)
