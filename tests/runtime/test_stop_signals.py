"""Stopping all ranks at one step, in a loop of one's own and under the Trainer."""

import multiprocessing
import os
import signal
import time

import pytest
import tiny_models
import torch
import transformers
from frameworks import ALONE, Mesh, run_on, weights
from helpers import each, on_ranks, rank

import spectp


@on_ranks(2)
def test_one_rank_s_signal_reaches_all_and_stays():
    before = signal.getsignal(signal.SIGUSR1)
    with spectp.StopSignals(signal.SIGUSR1, pg=spectp.ProcessGroup(1)) as stop:
        assert not stop.received()
        if rank():
            signal.raise_signal(signal.SIGUSR1)
        assert stop.received() and stop.received()
    assert signal.getsignal(signal.SIGUSR1) == before


def test_a_bad_signal_changes_nothing_and_a_forked_worker_can_be_ended():
    before = signal.getsignal(signal.SIGTERM)
    for bad in (signal.SIGKILL, "SIGTERM"):
        with pytest.raises(spectp.ShardError, match="signals that a process can handle"):
            spectp.StopSignals(signal.SIGTERM, bad)
        assert signal.getsignal(signal.SIGTERM) == before
    fork = multiprocessing.get_context("fork")
    with spectp.StopSignals():
        started = fork.Event()
        (worker := fork.Process(target=lambda: (started.set(), time.sleep(60)))).start()
        started.wait(), worker.terminate(), worker.join(30)
    assert worker.exitcode == -signal.SIGTERM


class Preempt(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **options):
        if state.global_step == 1 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.usefixtures("fresh_accelerate")
@each("mesh", [Mesh(1, 2, 3), Mesh(2)], swept=[Mesh(2)], ids=str)
def test_the_trainer_saves_and_stops_on_sigterm(mesh, tmp_path):
    def trainer(mesh, **options):
        model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
        rows = [
            dict(input_ids=row, labels=row) for row in tiny_models.text_batch(16, 4)["input_ids"]
        ]
        arguments = transformers.TrainingArguments(
            tmp_path / str(mesh),
            per_device_train_batch_size=2 // mesh.dp,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=1e-2,
            adam_epsilon=1e-4,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            enable_jit_checkpoint=mesh.tp > 1,
        )
        if mesh is ALONE:
            return transformers.Trainer(model, arguments, train_dataset=rows)
        return spectp.hf.Trainer(
            model, arguments, train_dataset=rows, offload=True, **mesh.options, **options
        )

    def job(mesh):
        if mesh is not ALONE:
            assert trainer(mesh, callbacks=[Preempt]).train().global_step == 2
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            assert os.listdir(tmp_path / str(mesh)) == ["checkpoint-2"]
        run = trainer(mesh)
        assert run.train(resume_from_checkpoint=mesh is not ALONE).global_step == 4
        return weights(run.model)

    torch.testing.assert_close(run_on(mesh, job), run_on(ALONE, job), rtol=1e-3, atol=1e-4)
