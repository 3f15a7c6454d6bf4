"""Folders that several saves or exports write to, one after another or at once."""

import json
import os
import sys
from itertools import count

import pytest
import torch
from helpers import on_ranks, rank
from safetensors.torch import load_file
from torch import nn

import spectp
from spectp import checkpoint


def filled(value):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    for weight in model.parameters():
        nn.init.constant_(weight, value)
    return model


def exported_values(folder):
    """As transformers reads a folder: a single file comes before an index."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        files = set(index["weight_map"].values())
    return [t[0, 0].item() for file in files for t in load_file(folder / file).values()]


def is_killed_exporting(folder, size, at):
    """Exports in a child that dies before its `at`-th change to the file system."""
    if not (child := os.fork()):
        changes = count()
        events = ("os.rename", "os.link", "os.symlink", "os.remove")
        sys.addaudithook(lambda name, _: name in events and next(changes) == at and os._exit(9))
        try:
            checkpoint.export(folder, filled(2), max_shard_size=size)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.parametrize("sizes", [(64, 64), ("1GB", 64), (128, "1GB")], ids=str)
def test_a_killed_export_leaves_the_old_one_or_the_new(sizes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    checkpoint.export(tmp_path, filled(1), max_shard_size=sizes[0])
    names, seen = sorted(os.listdir(tmp_path)), set()
    for at in count(0, 2):
        is_killed = is_killed_exporting(tmp_path, sizes[1], at)
        seen.add(tuple(exported_values(tmp_path)))
        checkpoint.export(tmp_path, filled(1), max_shard_size=sizes[0])
        assert sorted(os.listdir(tmp_path)) == names
        assert not any(path.is_symlink() for path in tmp_path.iterdir())
        if not is_killed:
            break
    assert seen == {(1, 1, 1), (2, 2, 2)}


def test_an_export_needs_no_links(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    checkpoint.export(tmp_path, filled(1), max_shard_size=64)
    monkeypatch.setattr(os, "link", refuse)
    checkpoint.export(tmp_path, filled(2))
    assert os.listdir(tmp_path) == ["model.safetensors"] and exported_values(tmp_path) == [2] * 3


@on_ranks(3)
def test_ranks_that_each_save_a_whole_model_leave_one_copy(tmp_path):
    everyone = spectp.ProcessGroup().everyone
    for _ in range(10):
        everyone.exchange("start", b"")
        checkpoint.save(tmp_path / "saved", filled(rank()))
        checkpoint.export(tmp_path / "exported", filled(rank()), max_shard_size=64)
    everyone.exchange("end", b"")
    assert len({path.name[:16] for path in (tmp_path / "saved").glob("*.safetensors")}) == 1
    checkpoint.load(tmp_path / "saved", model := filled(9))
    assert torch.cat(list(model.parameters())).unique().tolist() in ([0], [1], [2])
    assert len(set(exported_values(tmp_path / "exported"))) == 1
    assert len(os.listdir(tmp_path / "exported")) == 4
