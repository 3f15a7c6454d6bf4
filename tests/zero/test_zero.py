"""Every rank has its own data here, and the oracle is one process that sees all of it."""

import copy
from contextlib import nullcontext

import pytest
import tiny_models
import torch
import transformers
from helpers import (
    assert_close,
    assert_same_weights,
    is_split,
    kinds,
    mlp,
    on_ranks,
    rank,
    staged,
    stored_share,
    world,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import spectp
from spectp import zero


def rows(step, part):
    return torch.randn(3, 6, generator=torch.Generator().manual_seed(100 * step + part))


def assert_same_gradients(model, plain, **options):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, **options)


def stored(tensors):
    return sum(spectp.local_tensor(t).nbytes for t in tensors if t is not None and t.ndim)


@pytest.mark.parametrize("transport", ["auto", "torch"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(3, 4)
def test_each_stage_equals_one_process(stage, transport):
    pg = spectp.ProcessGroup(tp_degree=2 if world() == 4 else 1, transport=transport)
    parts, plain = pg.dp_world_size(), tiny_models.build("GPT2LMHeadModel", n_layer=2)
    model = copy.deepcopy(plain)
    spectp.init_module(model, pg=pg)
    shard_bytes = stored(model.parameters())
    model, optimizer = staged(model, stage, lr=1e-2, eps=1e-4)
    reference = torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-4)
    for step in range(3):
        ids = tiny_models.text_batch(2 * parts, seed=step)["input_ids"]
        for net, stepper, batch in (
            (plain, reference, ids),
            (model, optimizer, ids.chunk(parts)[pg.dp_local_rank()]),
        ):
            stepper.zero_grad()
            net(batch, labels=batch).loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            stepper.step()
    assert_same_weights(model, plain, floor=1e-5)
    state = (value for entry in optimizer.state.values() for value in entry.values())
    held = stored(model.parameters()) + stored(p.grad for p in model.parameters()) + stored(state)
    expected = {0: 16, 1: 8 + 8 / parts, 2: 4 + 12 / parts, 3: 16 / parts}[stage]
    assert held / (shard_bytes / 4) == pytest.approx(expected, rel=0.05)


class Looping(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.fc1, self.fc2, self.fc3, self.unused = (nn.Linear(5, 5) for _ in range(4))
        self.gain, self.reentrant = nn.Parameter(torch.tensor(2.0)), reentrant
        self.fc2.bias.requires_grad_(False)

    def forward(self, x):
        for _ in range(2):
            x = self.fc2(checkpoint(self.fc1, x, use_reentrant=self.reentrant))
        return self.fc3(x) * self.gain + self.fc1.weight[: len(x)]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_stage_3_with_repeats_checkpoints_and_accumulation(reentrant, autocast):
    plain = Looping(reentrant)
    model = zero.ShardedModel(copy.deepcopy(plain))

    def backward(net, step, part, weight):
        x = rows(step, part)[: 2 + part, :5].requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            loss = net(x).float().square().mean()
        (loss * weight).backward()

    for step in range(2):
        backward(model, step, rank(), 1)
        for part in range(2):
            backward(plain, step, part, 0.5)
    assert_same_gradients(model, plain)
    assert is_split(model.fc1.weight.grad)
    assert stored_share(model) < 0.62


@on_ranks(2)
def test_stage_3_frees_weights_and_bundles_small_ones():
    model = zero.ShardedModel(nn.Sequential(*(mlp(512, 600) for _ in range(2))))
    saved = []
    with (
        spectp.record_collectives() as records,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        loss = model(torch.ones(1, 512)).sum()
    assert kinds(records) == ["all_gather"] * 5  # four matrices, and all the biases at once
    assert max(t.numel() for t in saved if type(t) is torch.Tensor) <= 600
    with spectp.record_collectives() as records:
        loss.backward()
    assert kinds(records).count("all_gather") == 3  # again, since nothing was kept


@on_ranks(1, 2)
def test_stage_3_lazily_and_in_a_lower_dtype():
    plain = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, most=0)
    with spectp.ShardInitContext(lazy=True):
        lazy = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, most=0)
    model = copy.deepcopy(zero.ShardedModel(lazy, compute_dtype=torch.bfloat16))
    assert_same_weights(model, plain, tolerance=0, floor=0)
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    output = model(**tiny_models.text_batch(seed=rank()))
    assert output.logits.dtype == torch.bfloat16
    output.loss.backward()
    sum(
        plain(**tiny_models.text_batch(seed=part)).loss / world() for part in range(world())
    ).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad.float(), 3e-2)
    prompt = tiny_models.text_batch(seed=rank())["input_ids"]
    assert torch.equal(
        *(net.generate(prompt, max_new_tokens=3, min_new_tokens=3) for net in (model, plain))
    )


@pytest.mark.parametrize("transport", ["auto", "torch"])
@on_ranks(2)
def test_stage_3_when_ranks_use_different_parameters(transport):
    class Either(nn.ModuleList):
        def forward(self, x, part):
            return self[part](x).sin().sum()

    plain, x = Either(nn.Linear(512, 512, bias=False) for _ in range(2)), torch.ones(1, 512)
    model = zero.ShardedModel(copy.deepcopy(plain), spectp.ProcessGroup(1, transport=transport))
    model(x, rank()).backward()
    ((plain(x, 0) + plain(x, 1)) / 2).backward()
    assert_same_gradients(model, plain)
    assert stored_share(model) == 0.5


@pytest.mark.sweep
@pytest.mark.parametrize("bucket", [0, 2**10, 2**23])
@on_ranks(2)
def test_stage_2_with_closures_and_casts(bucket):
    def build(seed):
        torch.manual_seed(seed)
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(
                vocab_size=131, n_positions=16, n_embd=256, n_layer=12, n_head=4, **dropouts
            )
        )

    plain, options = build(0), {"lr": 1e-3, "momentum": 0.99}
    model, optimizer = staged(build(rank()), 2, torch.optim.SGD, bucket=bucket, **options)
    reference = torch.optim.SGD(plain.parameters(), **options)
    for step in range(10):
        for net, stepper, parts in ((model, optimizer, [rank()]), (plain, reference, [0, 1])):

            def closure(net=net, parts=parts, step=step):
                net.zero_grad(set_to_none=step % 2 == 0)
                for part in parts:
                    (
                        net(**tiny_models.text_batch(1, 8, 2 * step + part)).loss / len(parts)
                    ).backward()

            stepper.step(closure)
            net.half().float()
    assert_same_weights(model, plain, tolerance=0, floor=0)
    assert is_split(model.lm_head.weight.grad)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.norm = nn.ModuleList(mlp() for _ in range(4)), nn.BatchNorm1d(6)

    def forward(self, x, part):
        for index in [[0, 1], [1, 0, 1], [2]][part]:
            x = self.branches[index](x)
        return self.norm(x)


@pytest.mark.parametrize("bucket", [0, 2**23])
@on_ranks(3)
def test_stage_2_when_ranks_use_different_parameters(bucket):
    plain = Branching()
    model = copy.deepcopy(plain)
    optimizers = [zero.ShardedOptimizer(part.parameters(), lr=0.1) for part in model.children()]
    model = zero.ShardedDataParallel(model, optimizers, reduce_buffer_size=bucket).to("cpu")
    for step, syncs in enumerate([False, True, True, False, True]):
        with nullcontext() if syncs else model.no_sync(), spectp.record_collectives() as records:
            model(rows(step, rank()), rank()).pow(3).sum().backward()
        assert ("reduce_scatter" in kinds(records)) == syncs
        sum(plain(rows(step, part), part).pow(3).sum() / 3 for part in range(3)).backward()
    assert_same_gradients(model, plain, floor=1e-4)
    assert model.branches[3][0].weight.grad is None
    model.sync_buffers()
    means = model.pg.everyone.stack(model.norm.running_mean)
    assert (means == means[0]).all()
    with pytest.raises(spectp.ShardError, match="after its first forward"):
        model.to("meta")


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "LBFGS", "Adagrad"])
@on_ranks(3)
def test_stage_1_around_any_optimizer(name):
    plain = nn.Linear(6, 7, bias=False)  # more ranks than parameters
    options = {"lr": 0.05} | ({"max_iter": 3} if name == "LBFGS" else {})
    model, optimizer = staged(copy.deepcopy(plain), 1, getattr(torch.optim, name), **options)
    reference = getattr(torch.optim, name)(plain.parameters(), **options)
    for step in range(3):
        for net, stepper, parts in ((model, optimizer, [rank()]), (plain, reference, range(3))):

            def closure(net=net, parts=parts, step=step):
                net.zero_grad()
                loss = net(torch.cat([rows(step, part) for part in parts])).square().mean()
                loss.backward()
                return loss

            stepper.step(closure)
    assert_same_weights(model, plain, tolerance=3e-3 if name == "Muon" else 1e-4)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_the_optimizer_s_habits(stage):
    plain = mlp()
    model = copy.deepcopy(plain)
    optimizer = zero.ShardedOptimizer(model[0].parameters(), torch.optim.Adam, lr=0.1)
    reference = torch.optim.Adam(plain[0].parameters(), lr=0.1)
    wrapped = zero.ShardedDataParallel(model, optimizer) if stage == 2 else model
    for net, call, stepper, parts in (
        (model, wrapped, optimizer, [rank()]),
        (plain, plain, reference, [0, 1]),
    ):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.5)
        scaler = torch.amp.GradScaler("cpu")
        net[0].bias.requires_grad_(False)
        for step in range(5):
            if step == 1:
                stepper.add_param_group({"params": net[2].parameters(), "lr": 0.02})
                stepper.param_groups[0]["betas"] = (0.5, 0.9)
                net[0].bias.requires_grad_()
            net.zero_grad()
            x = torch.cat(
                [rows(step, part) * (torch.inf if (step, part) == (2, 1) else 1) for part in parts]
            )
            scaler.scale(call(x).square().mean()).backward()
            scaler.unscale_(stepper)
            if stepper is optimizer:
                optimizer.clip_grad_norm(0.1)
            else:
                nn.utils.clip_grad_norm_(
                    [p for group in stepper.param_groups for p in group["params"]], 0.1
                )
            scaler.step(stepper)
            scaler.update()
            scheduler.step()
    assert_same_weights(model, plain)

    optimizer.consolidate_state_dict(recipient_rank=1)
    state = optimizer.state_dict()
    assert is_split(state["state"][0]["exp_avg"]) == (rank() == 0)
    if rank() == 1:
        torch.testing.assert_close(state["state"], reference.state_dict()["state"])
    optimizer.load_state_dict(reference.state_dict())
    assert is_split(optimizer.state[model[0].weight]["exp_avg"])
    assert optimizer.param_groups[1]["params"][0] is model[2].weight


@on_ranks(4)
def test_the_sampler_gives_a_tensor_group_one_batch():
    pg = spectp.ProcessGroup(tp_degree=2)
    drawn = pg.everyone.stack(torch.tensor(list(spectp.DataSampler(range(10), pg)))).tolist()
    assert drawn[0] == drawn[1]
    assert sorted(drawn[0] + drawn[3]) == list(range(10))
