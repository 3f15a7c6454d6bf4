"""A split model that is used from one process."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tiny_models
import torch
import transformers
from helpers import mlp, stored_share

import spectp
from spectp.launcher import connection

IDS = torch.arange(3, 9)[None]


def llama():
    return tiny_models.build("LlamaForCausalLM").eval()


@pytest.fixture(scope="module")
def model():
    with spectp.remote(llama, 2) as handle:
        yield handle


def generated(model, **options):
    return model.generate(IDS, **{"max_new_tokens": 4, "do_sample": False} | options).tolist()


def processes(model):
    def pids(_):
        return spectp.ProcessGroup().everyone.exchange_json("pids", os.getpid())

    return list(map(psutil.Process, model.run(pids)))


def press_ctrl_c(after):
    main = threading.main_thread().ident
    threading.Timer(after, signal.pthread_kill, (main, signal.SIGINT)).start()


def test_calls_methods_and_attributes_give_one_process_s_values(model):
    plain = llama()
    found, wanted = model(IDS), plain(IDS)
    keys = [one.past_key_values.layers[0].keys for one in (found, wanted)]
    assert {type(found.logits), type(keys[0])} == {torch.Tensor} and not found.logits.requires_grad
    torch.testing.assert_close((found.logits, keys[0]), (wanted.logits, keys[1]))
    assert generated(model) == generated(plain) and model.run(stored_share) < 0.6
    assert model.eval() is model and len(model.model.layers) == len(plain.model.layers)
    assert torch.equal(
        model.model.layers[1].mlp.up_proj.weight, plain.model.layers[1].mlp.up_proj.weight
    )
    assert torch.equal(next(model.parameters()), next(plain.parameters()))
    assert [name for name, _ in model.named_children()] == ["model", "lm_head"]
    assert "LlamaMLP" in repr(model) and not hasattr(model, "no_such_thing")


def test_the_caller_s_seed_and_its_changes_to_a_config_reach_the_ranks(model):
    def samples(one):
        torch.manual_seed(1)
        return [generated(one, do_sample=True) for _ in range(2)]

    first, second = samples(model)
    assert [first, second] == samples(llama()) and first != second
    model.generation_config.max_new_tokens = 2
    config = model.config
    assert model.generate(IDS).shape == (1, 8) and model.config is config
    config.use_cache, model.note = False, "kept"
    assert model(IDS).past_key_values is None and model.note == "kept"
    config.use_cache, model.generation_config.max_new_tokens = True, None


def test_training_keeps_its_optimizer_on_the_ranks():
    def step(model, optimizer, x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    def build():
        torch.manual_seed(0)
        spectp.init_module(model := mlp(), example_inputs=x)
        return model

    x, _, plain = torch.randn(3, 6), torch.manual_seed(0), mlp()
    theirs = torch.optim.Adam(plain.parameters())
    model = spectp.remote(build, 2)
    ours, ranks = model.run(lambda model: torch.optim.Adam(model.parameters())), processes(model)
    for _ in range(3):
        torch.testing.assert_close(model.run(step, ours, x), step(plain, theirs, x))
    listening = [c for p in ranks for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {one.laddr.ip for one in listening} <= {"127.0.0.1"}  # gloo's
    del model, ours
    gc.collect()
    assert not any(process.is_running() for process in ranks)


def test_a_streamer_gets_each_token_before_the_next_is_made(model, tmp_path):
    class Streamer(transformers.generation.BaseStreamer):
        def put(self, tokens):
            seen.extend(tokens.flatten().tolist())
            (tmp_path / str(len(seen))).touch()

        def end(self):
            seen.append("end")

    def once_seen(ids, scores):
        while not (tmp_path / str(ids.shape[1])).exists():
            time.sleep(0.01)
        return scores

    seen = []
    (tokens,) = generated(model, streamer=Streamer(), logits_processor=[once_seen])
    assert seen == [*tokens, "end"]


def test_an_exception_arrives_as_itself_and_the_model_stays(model):
    class OwnError(Exception):
        pass

    def fail(_, ranks):
        if torch.distributed.get_rank() in ranks:
            raise OwnError(7)

    for ranks in ({0, 1}, {1}):
        with pytest.raises(OwnError, match="7") as caught:
            model.run(fail, ranks)
        assert "in fail" in str(caught.value.__cause__)
    with pytest.raises(spectp.RankError, match="return the same ones on every rank"):
        model.run(lambda model: torch.distributed.get_rank() or model.lm_head.weight)
    with pytest.raises(TypeError, match="pickle"):
        model.run(lambda _: threading.Lock())
    assert generated(model) == generated(llama())


def test_ctrl_c_stops_the_call_and_the_model_stays(model, monkeypatch):
    def forever(model):
        while True:
            model(IDS)

    for work, seconds in ((forever, 5), (lambda _: time.sleep(600), 0.5)):
        monkeypatch.setattr(connection, "_STOP_SECONDS", seconds)
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(0.3)
            model.run(work)
        assert generated(model) == generated(llama())


@pytest.mark.parametrize(
    ("end", "error", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), spectp.RankError, "rank 1 died.*memory"),
        (lambda: 1 / 0, ZeroDivisionError, "only some of its ranks raised ZeroDivisionError"),
    ],
)
def test_a_handle_says_why_its_ranks_are_gone(end, error, words, monkeypatch):
    monkeypatch.setattr(connection, "_GRACE_SECONDS", 0.3)
    ranks = processes(model := spectp.remote(llama, 2))
    with pytest.raises(error):
        model.run(lambda model: end() if torch.distributed.get_rank() else model(IDS))
    with pytest.raises(spectp.RankError, match=words):
        model(IDS)
    assert not any(process.is_running() for process in ranks) and repr(model) == "Remote(closed)"


def test_bad_arguments_are_named():
    for build, ranks, words in ((mlp(), 2, "a function"), (mlp, 0, "from 1"), (int, 1, "not int")):
        with pytest.raises(spectp.ShardError, match=words):
            spectp.remote(build, ranks)


@pytest.mark.sweep
def test_a_script_without_a_main_guard_needs_no_fork_and_leaves_nothing(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import os, psutil, torch, spectp
spectp.devices.survives_fork = lambda: False  # as once CUDA is awake
assert spectp.spawn(lambda: torch.distributed.get_rank(), 2) == [0, 1]
model = spectp.remote(lambda: torch.nn.Linear(4, 6), 2)
assert model(torch.ones(4)).shape == (6,)
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), 9)
""")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, timeout=200
    )
    assert len(done.stdout.split()) >= 2, done.stderr  # the pipes close when the ranks end
    assert not list(tmp_path.glob("spectp-*"))


@pytest.mark.sweep
def test_the_example_notebook_runs_in_a_kernel():
    import nbclient
    import nbformat

    notebook = nbformat.read(str(Path(__file__).parents[2] / "docs/examples/notebook.ipynb"), 4)
    nbclient.execute(notebook, timeout=300)
    printed = "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ())
    )
    assert "Paris" in printed and "50% of the parameters" in printed
