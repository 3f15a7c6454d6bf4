"""A checkpoint's folder beside readers, leftovers and the file system's refusals."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, mlp, on_ranks

import spectp
from spectp import checkpoint
from spectp.checkpoint import CheckpointError, folder

fork = multiprocessing.get_context("fork")


def tokens(path):
    return {file.name[:16] for file in path.glob("*.safetensors")}


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    "flock", [fcntl.flock, no_flock, lambda *_: None], ids=["flock", "missing", "host-local"]
)
def test_a_slow_reader_and_a_save_pass_each_other(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    old, new, path = mlp(), mlp(), tmp_path / "last"
    checkpoint.save(path, old, max_shard_size=1)
    began, go = fork.Event(), fork.Event()
    slowly = {"progress": lambda *_: (began.set(), go.wait()), "max_shard_size": 1}
    reader = fork.Process(target=checkpoint.merge, args=(path, tmp_path / "merged"), kwargs=slowly)
    reader.start()
    try:
        assert began.wait(60)
        for _ in range(3):
            checkpoint.save(path, new)
        assert len(tokens(path)) == 2  # the reader's and the latest
    finally:
        go.set()
        reader.join()
    checkpoint.load(tmp_path / "merged", loaded := mlp())
    assert_same_weights(loaded, old, tolerance=0, floor=0)
    checkpoint.save(path, new)
    assert len(tokens(path)) == 1
    assert not list(path.glob(".*"))


def test_another_host_s_lease_holds_until_it_is_old(tmp_path):
    checkpoint.save(tmp_path, model := mlp())
    with folder.reading(tmp_path):
        (lease,) = tmp_path.glob(".lease-*")
        name = lease.name.split("-")
        theirs = tmp_path / "-".join([*name[:3], "0" * 8, "999999999", name[-1]])
        lease.rename(theirs)
    checkpoint.save(tmp_path, model)
    assert len(tokens(tmp_path)) == 2
    os.utime(theirs, (0, 0))
    checkpoint.save(tmp_path, model)
    assert len(tokens(tmp_path)) == 1
    assert not list(tmp_path.glob(".*"))


def test_rewriting_in_place_gives_way_to_a_newer_save(tmp_path):
    checkpoint.save(tmp_path, model := mlp())
    save = lambda *_: checkpoint.save(tmp_path, model, extra="newer")  # noqa: E731
    with pytest.raises(CheckpointError, match="newer checkpoint"):
        checkpoint.merge(tmp_path, tmp_path, progress=save)
    assert checkpoint.load(tmp_path, model) == "newer"
    assert len(tokens(tmp_path)) == 1


def test_a_killed_export_s_draft_is_cleared(tmp_path):
    def killed():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        checkpoint.export(tmp_path, mlp())

    (process := fork.Process(target=killed)).start()
    process.join()
    assert list(tmp_path.glob(".unfinished-export-*"))
    checkpoint.export(tmp_path, mlp())
    assert os.listdir(tmp_path) == ["model.safetensors"]


@on_ranks(2)
def test_new_groups_leave_no_threads_or_descriptors():
    def use():
        for degree in (1, 2):
            pg = spectp.ProcessGroup(degree)
            assert {pg.dp_process_group().size(), pg.tp_process_group().size()} == {1, 2}
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    before = use()
    assert all(now <= then for _ in range(5) for now, then in zip(use(), before, strict=True))


def test_an_empty_manifest_is_named_and_can_be_replaced(tmp_path):
    checkpoint.save(tmp_path, model := mlp())
    (tmp_path / "manifest.json").write_text("")
    with pytest.raises(CheckpointError, match=r"manifest\.json.*is empty"):
        checkpoint.load(tmp_path, model)
    checkpoint.save(tmp_path, model, extra=1)
    assert checkpoint.load(tmp_path, model) == 1
    assert len(tokens(tmp_path)) == 1


@pytest.mark.parametrize(
    ("version", "words"),
    [("1", "the text '1'.*number, 1 to [24]"), (None, 'no "version"'), (5, "upgrade")],
)
def test_a_wrong_version_is_named(tmp_path, version, words):
    checkpoint.save(tmp_path, model := mlp())
    spectp.make_plan(model, 2).save(tmp_path / "plan.json")
    for file in (tmp_path / "manifest.json", tmp_path / "plan.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": version}))
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(tmp_path, model)
    with pytest.raises(spectp.ShardError, match=words):
        spectp.Plan.load(tmp_path / "plan.json")


def test_a_missing_permission_is_named():
    def run():
        model = mlp()
        if os.getuid() == 0:  # root is never refused
            with tempfile.TemporaryDirectory() as name:  # imports, while they are readable
                checkpoint.save(name, model), checkpoint.load(name, model)
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as name:
            checkpoint.save(path := Path(name), model)
            reads = [lambda: checkpoint.load(path, model), lambda: checkpoint.check(path)]
            writes = [lambda: checkpoint.save(path, model), lambda: checkpoint.export(path, model)]
            cases = [(file, 0, reads) for file in path.iterdir()]
            for file, mode, uses in [*cases, (path, 0, reads + writes), (path, 0o500, writes)]:
                file.chmod(mode)
                for use in uses:
                    with pytest.raises(CheckpointError, match=r"^cannot .*Permission denied"):
                        use()
                file.chmod(0o700)
            checkpoint.check(path)

    torch.manual_seed(0)
    spectp.spawn(run, 1, timeout=200)
