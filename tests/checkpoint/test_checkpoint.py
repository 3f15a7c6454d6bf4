import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import tiny_models
import torch
from helpers import (
    FORMAT_1,
    assert_close,
    assert_same_weights,
    assert_sharded,
    mlp,
    on_ranks,
    rank,
    shard,
    with_twin,
    world,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import spectp
from spectp import checkpoint, zero
from spectp.checkpoint import (
    CheckpointError,
    ParamDistMeta,
    build_checkpoints,
    folder,
    rank_files,
)
from spectp.checkpoint.reader import Reader

EXTRA = {"step": 3, "best": float("inf"), 7: (torch.arange(3), b"\x00", [None, {"é"}])}


class Net(nn.Module):
    """Tied, fused, frozen and scalar parameters, a buffer and dropout."""

    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(7, 5), nn.Linear(5, 18)
        self.down, self.head = nn.Linear(9, 5), nn.Linear(5, 7)
        self.head.weight, self.gain = self.table.weight, nn.Parameter(torch.rand(()))
        self.down.bias.requires_grad_(False)
        self.register_buffer("offset", torch.rand(5))

    def forward(self, ids):
        x = self.table(ids) + self.offset
        gate, value = self.up(x).chunk(2, -1)
        return self.head(x + self.down(torch.dropout(gate * value, 0.2, True))) * self.gain


def build(layout, seed):
    """`layout` is (tensor ranks, mode, ZeRO stage); None for a plain model."""
    torch.manual_seed(seed)
    model, (tp, mode, stage) = Net(), layout or (0, None, None)
    if layout:
        pg = spectp.ProcessGroup(tp, depth=(1 if tp == 4 else tp) if mode == "2.5d" else None)
        spectp.init_module(model, pg=pg, mode=mode, example_inputs=torch.tensor([[1]]))
    if stage in (0, 3):
        model = (zero.ShardedModel if stage else zero.data_parallel)(model)
    if stage not in (1, 2):
        return model, torch.optim.AdamW(model.parameters(), lr=0.01 + seed)
    optimizer = zero.ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01 + seed)
    return (zero.ShardedDataParallel(model, optimizer) if stage == 2 else model), optimizer


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(7, (4, 3))).square().mean().backward()
        optimizer.step()
    state = {
        f"{i}.{key}": spectp.full_tensor(t).clone()
        for i, one in optimizer.state_dict()["state"].items()
        for key, t in one.items()
    }
    weights = {key: value.clone() for key, value in spectp.full_state_dict(model).items()}
    return weights | state | {"lr": optimizer.param_groups[0]["lr"]}


def assert_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def train_and_save(layout, path):
    model, optimizer = build(layout, 0)
    state = train(model, optimizer)
    checkpoint.save(path, model, optimizer, max_shard_size=200, extra=EXTRA)
    return state, train(model, optimizer)


def load_and_train(layout, path):
    model, optimizer = build(layout, 1)
    extra = checkpoint.load(path, model, optimizer)
    assert repr(extra) == repr(EXTRA)
    return train(model, optimizer, steps=0), train(model, optimizer)


@st.composite
def layouts(draw):
    count = draw(st.integers(1, 4))
    tp = draw(st.sampled_from([n for n in range(1, 5) if count % n == 0]))
    return count, (
        tp,
        draw(st.sampled_from(["auto", "row", "col", "2.5d"])),
        draw(st.integers(0, 3)),
    )


@given(layouts(), layouts())
def test_any_layout_loads_on_any_other(ranks, tmp_path_factory, source, target):
    path = tmp_path_factory.mktemp("é p")
    saved, continued = ranks(source[0], train_and_save, source[1], path)[0]
    assert_bits(load_and_train(None, path)[0], saved)
    for loaded, _ in ranks(target[0], load_and_train, target[1], path):
        assert_bits(loaded, saved)
    assert_bits(ranks(source[0], load_and_train, source[1], path)[0][1], continued)
    stored = [
        t for file in path.glob("*-model*") for t in safetensors.torch.load_file(file).values()
    ]
    assert sum(t.numel() for t in stored) == sum(p.numel() for p in Net().parameters()) + 5


def test_format_1_still_opens():
    expected = safetensors.torch.load_file(FORMAT_1.with_suffix(".safetensors"))
    assert_bits(load_and_train(None, FORMAT_1)[0], expected | {"lr": 0.01})


def test_merge_and_redist(tmp_path):
    expected, _ = load_and_train(None, FORMAT_1)
    checkpoint.merge(FORMAT_1, tmp_path / "whole")
    checkpoint.redist(FORMAT_1, tmp_path / "three", 3)
    plan = spectp.make_plan(Net(), 4, mode="2.5d", example_inputs=torch.tensor([[1]]))
    shutil.copytree(FORMAT_1, tmp_path / "grid")
    checkpoint.redist(tmp_path / "grid", tmp_path / "grid", plan=plan)
    for name, count in (("whole", 1), ("three", 3), ("grid", 4)):
        checkpoint.check(tmp_path / name)
        assert len(list((tmp_path / name).glob("*-model*"))) == count
        assert_bits(load_and_train(None, tmp_path / name)[0], expected)


def test_a_lazy_model_loads():
    with spectp.ShardInitContext(lazy=True):
        model = Net()
    checkpoint.load(FORMAT_1, model)
    expected, _ = load_and_train(None, FORMAT_1)
    assert_bits(dict(model.state_dict()), {key: expected[key] for key in model.state_dict()})


@pytest.mark.parametrize(
    ("where", "name", "victim", "survivor"),
    [
        (rank_files, "write_file", 0, "old"),
        (os, "fsync", 1, "old"),
        (folder, "commit", 0, "old"),
        (os, "replace", 0, "old"),
        (Path, "unlink", 0, "new"),
    ],
)
def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path, where, name, victim, survivor):
    def save(seed, extra, killed):
        model, optimizer = build((2, "auto", 0), seed)
        if killed and rank() == victim:
            setattr(where, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        checkpoint.save(tmp_path, model, optimizer, extra=extra)

    (tmp_path / "notes.txt").write_text("mine")
    spectp.spawn(save, 2, 0, "old", False, timeout=300)
    count = len(os.listdir(tmp_path))
    with pytest.raises(spectp.RankError, match=f"rank {victim}"):
        spectp.spawn(save, 2, 1, "new", True, timeout=300)
    model = Net()
    assert checkpoint.load(tmp_path, model) == survivor
    assert_same_weights(model, build(None, int(survivor == "new"))[0], tolerance=0, floor=0)
    spectp.spawn(save, 2, 2, "next", False, timeout=300)
    assert len(os.listdir(tmp_path)) == count
    assert (tmp_path / "notes.txt").read_text() == "mine"


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def rewrite(path, change):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    manifest["checksum"] = folder._checksum(manifest["contents"])
    (path / "manifest.json").write_text(json.dumps(manifest))


DAMAGE = {
    "missing": (lambda path, file: file.unlink(), "model0.safetensors' is missing"),
    "truncated": (lambda path, file: os.truncate(file, 100), "model0.safetensors' is truncated"),
    "flipped": (lambda path, file: flip(file, -1), "model0.safetensors' is corrupt"),
    "header": (lambda path, file: flip(file, 20), "model0.safetensors' is corrupt"),
    "manifest": (lambda path, file: flip(path / "manifest.json", 900), "manifest.json"),
    "newer": (lambda path, file: rewrite(path, lambda m: m.update(version=5)), "version 5"),
    "index": (lambda path, file: flip(next(path.glob("*-rank1-index*")), 30), "json' is corrupt"),
    "no index": (lambda path, file: next(path.glob("*-rank0-index*")).unlink(), "json' is missing"),
    "outside": (
        lambda path, file: rewrite(
            path, lambda m: m["contents"]["files"].update({"../x": {"size": 1}})
        ),
        "outside",
    ),
    "absurd": (
        lambda path, file: rewrite(
            path, lambda m: m["contents"]["tensors"]["model/offset"].update(shape=[10**12])
        ),
        "model/offset",
    ),
    "huge": (
        lambda path, file: os.truncate(path / "manifest.json", 1 << 40),
        "larger than the limit",
    ),
    "gone": (lambda path, file: shutil.rmtree(path), "no checkpoint folder"),
}


@pytest.mark.parametrize("name", DAMAGE)
@on_ranks(2)
def test_damage_is_noticed_by_every_rank_and_changes_nothing(name, tmp_path):
    (damage, words), path = DAMAGE[name], tmp_path / "saved"
    train_and_save((2, "auto", 0), path)
    if rank() == 0:
        damage(path, next(path.glob("*-rank1-model0*")))
    model, optimizer = build((2, "auto", 0), 1)
    before = train(model, optimizer)
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(path, model, optimizer)
    assert_bits(train(model, optimizer, steps=0), before)


def test_a_model_or_optimizer_that_does_not_match(tmp_path):
    model = Net()
    with pytest.raises(CheckpointError, match="AdamW, not of SGD"):
        checkpoint.load(FORMAT_1, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(CheckpointError, match=r"lacks '0\.bias'"):
        checkpoint.load(FORMAT_1, mlp())
    model.up = nn.Linear(5, 20)
    with pytest.raises(CheckpointError, match=r"'up\.weight' has shape"):
        checkpoint.load(FORMAT_1, model)
    with pytest.raises(CheckpointError, match="extra/f"):
        checkpoint.save(tmp_path, model, extra={"f": print})
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(CheckpointError, match="not spectp's"):
        checkpoint.save(tmp_path, model)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_keeps_the_old_checkpoint(tmp_path, background):
    def run():
        import resource

        model, optimizer = build((2, "auto", 0), 0)
        checkpoint.async_save(tmp_path, model, optimizer, extra="old").wait()
        before = sorted(os.listdir(tmp_path))
        if rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        with pytest.raises(CheckpointError, match=r"cannot write .*rank1"):
            checkpoint.async_save(tmp_path, model).wait() if background else checkpoint.save(
                tmp_path, model
            )
        assert checkpoint.load(tmp_path, model) == "old"
        assert sorted(os.listdir(tmp_path)) == before

    spectp.spawn(run, 2, timeout=300)


@pytest.mark.core
@on_ranks(2)
def test_an_asynchronous_save_holds_the_state_of_its_call(tmp_path):
    model, optimizer = build((2, "auto", 0), 0)
    saved = train(model, optimizer)
    pending = checkpoint.async_save(tmp_path, model, optimizer, extra=EXTRA)
    train(model, optimizer, steps=20)
    pending.wait()
    assert_bits(load_and_train((1, "auto", 3), tmp_path)[0], saved)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "size"),
    [("BertForMaskedLM", "5GB"), ("MixtralForCausalLM", "200KB"), ("GPT2LMHeadModel", "5GB")],
)
@pytest.mark.core
@on_ranks(2)
def test_export_opens_in_plain_transformers(name, size, tmp_path):
    model, plain = with_twin(tiny_models.build(name).eval())
    assert_sharded(model)
    checkpoint.export(tmp_path / "out", model, max_shard_size=size)
    opened, report = type(plain).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same_weights(opened, plain, tolerance=0, floor=0)
    assert_close(*(net(**tiny_models.text_batch()).logits for net in (opened, plain)))
    with pytest.raises(spectp.ShardError, match=r"checkpoint\.export"):
        safetensors.torch.save_file({"w": model.get_input_embeddings().weight.data}, tmp_path / "w")
    with pytest.raises(spectp.ShardError, match=r"checkpoint\.export"):
        model.save_pretrained(tmp_path / f"stock{rank()}")
    with pytest.raises(CheckpointError, match="cannot export"):
        checkpoint.export(tmp_path / "out" / "config.json", model)


def stepped_linear():
    model = nn.Sequential()
    model.fc = nn.Linear(20, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(20)).backward()
    optimizer.step()
    return model, optimizer


def test_build_checkpoints():
    model, optimizer = stepped_linear()
    shards, none, meta = build_checkpoints(0, model)
    assert ([list(shard) for shard in shards], none) == ([["fc.weight", "fc.bias"]], [])
    assert meta == {"dist_meta": None, "params": ["fc.weight", "fc.bias"]}
    shards, states, meta = build_checkpoints(80, model, optimizer)
    assert [list(shard) for shard in shards] == [["fc.weight"], ["fc.bias"]]
    assert [(list(one["state"]), "param_groups" in one) for one in states] == [
        ([0], True),
        ([1], False),
    ]
    assert meta["param_to_os"] == {"fc.weight": 0, "fc.bias": 1}
    assert meta["paired_os"][1] == {"step": False, "exp_avg": True, "exp_avg_sq": True}


def test_replicas_are_dropped_only_on_request():
    model, optimizer = stepped_linear()
    dist_meta = dict.fromkeys(("fc.weight", "fc.bias"), ParamDistMeta(1, 2, 0, 1))
    shards, _, meta = build_checkpoints(0, model, optimizer, dist_meta=dist_meta)
    assert (len(shards[0]), meta["dist_meta"]["fc.bias"]) == (2, ParamDistMeta(1, 2, 0, 1))
    shards, states, _ = build_checkpoints(
        0, model, optimizer, dist_meta=dist_meta, eliminate_replica=True
    )
    assert (shards, [one["state"] for one in states]) == ([{}], [{}])


@on_ranks(2)
def test_dist_meta_describes_a_shard():
    model, _ = with_twin(nn.Linear(4, 6), mode="col")
    expected = ParamDistMeta(0, 1, rank(), world(), [0], [2], spec=spectp.ShardSpec([0], [2]))
    assert ParamDistMeta.of(model.weight, spectp.ProcessGroup()) == expected


@on_ranks(2)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    model, optimizer = build((2, "auto", 0), 0)
    train(model, optimizer)
    with pytest.raises(CheckpointError, match="rank 1 and rank 0 disagree about 'optimizer/"):
        checkpoint.save(tmp_path, model, None if rank() else optimizer)
    small = mock.patch.object(folder, "MAX_MANIFEST_BYTES", 1 << 16)
    with small, pytest.raises(CheckpointError, match="manifest would exceed"):
        checkpoint.save(tmp_path, model, extra="long" * 2**14)
    with pytest.raises(CheckpointError, match="split over other ranks than the model"):
        checkpoint.save(tmp_path, Net(), extra=shard(torch.ones(4), 0))
    assert not os.listdir(tmp_path)
    checkpoint.save(tmp_path, model, extra=None if rank() else torch.ones(2))
    assert checkpoint.load(tmp_path, model).tolist() == [1, 1]


@on_ranks(4)
def test_a_rank_reads_only_the_indexes_of_the_pieces_that_it_needs(tmp_path):
    spectp.init_module(model := nn.Linear(8, 8), zero_stage=3)
    checkpoint.save(tmp_path, model)
    assert "rank3" not in json.dumps(folder.read_manifest(tmp_path)["tensors"])
    with mock.patch.object(Reader, "_open", autospec=True, side_effect=Reader._open) as opens:
        checkpoint.load(tmp_path, model)
    assert {call.args[1].split("-")[1] for call in opens.mock_calls} == {f"rank{rank()}"}


def test_format_4_still_opens():
    expected = safetensors.torch.load_file(FORMAT_1.with_suffix(".safetensors"))
    assert_bits(
        load_and_train(None, FORMAT_1.with_name("checkpoint-4"))[0], expected | {"lr": 0.01}
    )
