"""After an exception or a signal, wherever it lands, all is right or the next use raises."""

import copy
import os
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
from helpers import assert_close, assert_same_weights, each, mlp, mlp_pair, on_ranks, rank, staged
from torch import nn

import spectp
from spectp import RankError, ShardError, checkpoint, zero
from spectp.checkpoint import CheckpointError, rank_files

SOURCE = os.path.dirname(spectp.__file__)
LAYOUTS = ["tensor", 0, 1, 2, 3]
TRIALS = int(os.environ.get("SPECTP_FUZZ", "0")) or 8


def build(layout, **options):
    """A model and its optimizer: on two ranks, or with a `layout` of None in one process."""
    torch.manual_seed(0)
    model, settings = nn.Sequential(mlp(), nn.LayerNorm(6)), {"lr": 0.1, "momentum": 0.5}
    if layout in (None, "tensor"):
        if layout:
            pg = spectp.ProcessGroup(**options)
            spectp.init_module(model, pg=pg, example_inputs=torch.ones(1, 6))
        return model, torch.optim.SGD(model.parameters(), **settings)
    pg = spectp.ProcessGroup(1, **options)
    return staged(model, layout, torch.optim.SGD, pg, bucket=0, **settings)


def train(model, optimizer, layout):
    optimizer.zero_grad()
    for halves in torch.randn(2, 2, 3, 6, generator=torch.Generator().manual_seed(1)):
        model(halves if layout in (None, "tensor") else halves[rank()]).sin().mean().backward()
    optimizer.step()


def after_steps(count):
    model, optimizer = build(None)
    for _ in range(count):
        train(model, optimizer, None)
    return model


def steps_behind(model, history):
    """After how many steps one process has these weights. It fails if it never has them."""
    for count, plain in enumerate(history):
        with suppress(AssertionError):
            assert_same_weights(model, plain)
            return count
    raise AssertionError("one process never has these weights")


@contextmanager
def at_line(number, action):
    """Calls `action` at the `number`th line that runs in spectp or an optimizer; yields a count."""
    seen = [0]

    def on_line(frame, event, _):
        seen[0] += event == "line"
        if event == "line" and seen[0] == number:
            action()
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        return on_line if name.startswith(SOURCE) or f"{os.sep}optim{os.sep}" in name else None

    sys.settrace(on_call)
    try:
        yield seen
    finally:
        sys.settrace(None)


def interrupt(*_):
    raise KeyboardInterrupt


def terminate():
    signal.raise_signal(signal.SIGTERM)


def seeded_line(seed, work):
    """A line of `work`, which this runs twice. With an odd `seed`, all ranks are about there."""
    work()  # fills the caches
    with at_line(0, None) as lines:
        work()
    return 1 + int(random.Random(seed if seed % 2 else f"{seed} {rank()}").random() * lines[0])


@each("layout", LAYOUTS, swept=[0, 1, 2])
def test_an_exception_anywhere_in_a_step_or_a_save(layout, tmp_path):
    history = [after_steps(count) for count in range(6)]

    def trial(seed):
        transport = "torch" if seed % 3 == 0 else "auto"
        model, optimizer = build(layout, timeout=2, transport=transport)
        work = [
            lambda: train(model, optimizer, layout),
            lambda: checkpoint.save(tmp_path / str(seed), model, optimizer),
        ]
        work[1]()
        aim = work[seed % 4 == 0]
        line = seeded_line(seed, aim)
        with suppress(KeyboardInterrupt, RankError), at_line(line, interrupt):
            aim()
        for _ in range(6):
            torch.set_grad_enabled(True)  # torch's own `finally` may have been cut short
            with suppress(RankError, ShardError, CheckpointError):
                work[0](), work[1]()
                if steps_behind(model, history) >= 4:
                    return True
        return False

    went_on = 0
    for seed in range(TRIALS):
        went_on += all(spectp.spawn(trial, 2, seed, timeout=200))
        checkpoint.load(tmp_path / str(seed), plain := build(None)[0])
        steps_behind(plain, history)
    assert went_on  # or refusing everything would pass


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["tensor", 2, 3])
def test_a_handler_that_saves_wherever_the_signal_lands(layout, tmp_path):
    history = [after_steps(count) for count in range(6)]

    def trial(seed):
        model, optimizer = build(layout)
        path, handled = tmp_path / str(seed), []

        def handler(*_):
            sys.settrace(None)
            checkpoint.save(path, model, optimizer, extra="preempted")
            handled.append(steps_behind(model, history))

        def periodic():
            checkpoint.save(path, model, optimizer, extra="periodic")

        def in_background():
            checkpoint.async_save(path, model, optimizer, extra="periodic").wait()

        aim = [periodic, in_background, lambda: train(model, optimizer, layout)][seed % 3]
        line = seeded_line(seed, aim)
        signal.signal(signal.SIGTERM, handler)
        # A rank that waits for the other never gets to its line.
        threading.Timer(0.3, lambda: handled or fired or os.kill(os.getpid(), 15)).start()
        fired = []
        with at_line(line, lambda: (fired.append(True), terminate())):
            aim()
        while not handled:
            time.sleep(0.05)
        return handled[0]

    for seed in range(TRIALS):
        try:
            counts = spectp.spawn(trial, 2, seed, timeout=200)
        except CheckpointError as error:
            assert seed % 3 == 2
            assert "step" in str(error)
            continue
        checkpoint.load(tmp_path / str(seed), plain := build(None)[0])
        assert counts == [steps_behind(plain, history)] * 2


def test_a_signal_waits_for_the_step_and_outranks_the_save_that_it_interrupts(tmp_path):
    def run():
        model, optimizer = build("tensor")
        signal.signal(signal.SIGTERM, lambda *_: checkpoint.save(tmp_path, model, extra="late"))
        with optimizer.register_step_pre_hook(lambda *_: terminate()):
            train(model, optimizer, "tensor")
        checkpoint.load(tmp_path, plain := build(None)[0])
        assert_same_weights(plain, after_steps(1))

        write_file = rank_files.write_file

        def preempted(*args):
            rank_files.write_file = write_file
            terminate()
            return write_file(*args)

        rank_files.write_file = preempted
        checkpoint.save(tmp_path, model, extra="early")
        return checkpoint.load(tmp_path, model)

    assert spectp.spawn(run, 2, timeout=200) == ["late"] * 2
    assert len({name[:16] for name in os.listdir(tmp_path)}) == 2  # one token, and the manifest


@on_ranks(2)
def test_ctrl_c_in_forward_leaves_the_guards_on_and_the_dtype_alone(tmp_path):
    model, _ = mlp_pair()
    with model[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(1, 6))
    with pytest.raises(RankError, match="different inputs"):
        model(torch.ones(1, 6) * rank())

    plain = after_steps(0)
    model = zero.ShardedModel(copy.deepcopy(plain), compute_dtype=torch.bfloat16)
    save = lambda *_: checkpoint.save(tmp_path, model)  # noqa: E731
    with model.module[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(1, 6))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    with model.module[1].register_forward_hook(save):  # in the middle of a pass
        assert model(torch.ones(1, 6)).dtype == torch.bfloat16
    checkpoint.load(tmp_path, loaded := after_steps(1))
    assert_same_weights(loaded, plain, tolerance=0, floor=0)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(2)
def test_a_failed_backward_leaves_nothing_behind_zero_grad(stage):
    plain, x = after_steps(0), torch.ones(2, 6)
    model, optimizer = staged(copy.deepcopy(plain), stage, torch.optim.SGD, lr=0.1)
    (model(x * rank()).sin().sum() * 100).backward()
    with next(model.parameters()).register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x).sin().sum().backward()
    with pytest.raises(ShardError, match="zero_grad"):
        optimizer.step()
    for net in (model, plain):
        net.zero_grad()
        net(x).sin().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@on_ranks(2)
def test_half_a_step_is_refused_until_the_model_is_loaded(tmp_path):
    class Failing(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()
            self.param_groups[0]["params"][0].add_(1)
            raise MemoryError

    (model, plain), x = mlp_pair(), torch.ones(1, 6)
    optimizer = Failing(model.parameters())
    checkpoint.save(tmp_path, model)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupt)  # nothing has been written
    assert_close(model(x), plain(x))
    for restore in (
        partial(checkpoint.load, tmp_path),
        lambda m: m.load_state_dict(plain.state_dict()),
    ):
        with pytest.raises(MemoryError):
            optimizer.step(lambda: None)
        for use in (lambda: model(x), partial(checkpoint.save, tmp_path, model), optimizer.step):
            with pytest.raises(ShardError, match="step was interrupted"):
                use()
        restore(model)
        assert_close(model(x), plain(x))


def test_a_signal_held_by_a_failed_step_still_arrives():
    def run():
        (_, optimizer), handled = build("tensor"), []
        signal.signal(signal.SIGTERM, handler := lambda *_: handled.append(True))
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(lambda: (terminate(), interrupt()))
        while not handled:
            time.sleep(0.01)
        return signal.getsignal(signal.SIGTERM) is handler

    assert all(spectp.spawn(run, 2, timeout=200))


def test_spawn_and_the_next_save_wait_for_a_background_save(tmp_path):
    def run():
        model, _ = build("tensor")
        write_file, go = rank_files.write_file, threading.Event()
        rank_files.write_file = lambda *args: (go.wait(), time.sleep(0.1), write_file(*args))[-1]
        pending = checkpoint.async_save(tmp_path / "first", model)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            pending.wait()
        go.set()
        model.load_state_dict(after_steps(1).state_dict())
        checkpoint.async_save(tmp_path / "second", model)

    spectp.spawn(run, 2, timeout=200)
    for count, name in enumerate(["first", "second"]):
        checkpoint.load(tmp_path / name, plain := after_steps(2))
        assert_same_weights(plain, after_steps(count), tolerance=0, floor=0)
