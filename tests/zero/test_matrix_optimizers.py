"""Optimizers that need more than single elements: whole matrices, or blocks."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from helpers import assert_close, assert_same_weights, each, kinds, mlp, on_ranks, stored_share

import spectp
from spectp import checkpoint

LAYOUTS = {"tensor": (4, 0), "zero1": (1, 1), "zero3": (1, 3), "both": (2, 3)}


def placed(plain, layout):
    (tp, stage), model = LAYOUTS[layout], copy.deepcopy(plain)
    x = torch.ones(2, plain[0].in_features)
    spectp.init_module(model, pg=spectp.ProcessGroup(tp), zero_stage=stage, example_inputs=x)
    assert stage == 1 or stored_share(model) < 0.3
    return model


def step(model, optimizer, seed):
    """Gives every layout the same gradients, bit for bit. Returns the step's collectives."""
    generator = torch.Generator().manual_seed(seed)
    optimizer.zero_grad()
    model(torch.ones(2, model[0].in_features)).sum().backward()
    for parameter in model.parameters():
        parameter.grad.copy_(torch.randn(parameter.shape, generator=generator))
    with spectp.record_collectives() as records:
        optimizer.step()
    return records


@pytest.mark.parametrize("layout", ["tensor", "zero3", "both"])
@on_ranks(4)
def test_muon_makes_at_most_three_collectives_a_matrix(layout):
    plain = mlp(16, 40)
    runs = [
        (m, torch.optim.Muon([m[0].weight, m[2].weight])) for m in (placed(plain, layout), plain)
    ]
    for seed in range(2):
        records, _ = (step(*run, seed) for run in runs)
        assert 2 <= len(records) <= 2 * 3
    assert_same_weights(runs[0][0], plain)


@on_ranks(4)
def test_a_matrix_that_changes_between_two_products_is_gathered_again():
    class Squaring(torch.optim.SGD):
        def step(self):
            (matrix,) = (p.grad for p in self.param_groups[0]["params"])
            self.found = [matrix @ matrix.T, matrix.T @ matrix]
            matrix.data.mul_(2)
            self.found.append(self.found[0] @ matrix)
            matrix[:3].add_(1)
            self.found += [matrix @ matrix.T, matrix[:1].expand_as(matrix) @ matrix.T]

    plain = mlp(16, 40)
    runs = [(model, Squaring([model[0].weight])) for model in (placed(plain, "tensor"), plain)]
    for run in runs:
        step(*run, 0)
    for found, wanted in zip(runs[0][1].found, runs[1][1].found, strict=True):
        assert_close(found, wanted)


@each("layout", list(LAYOUTS), swept=["zero1"])
@on_ranks(4)
def test_8_bit_adam_gathers_nothing_and_resumes_on_another_layout(layout, tmp_path):
    plain = mlp(16, 1024)
    models = (
        placed(plain, layout),
        placed(plain, "zero3" if layout == "tensor" else "tensor"),
        plain,
    )
    ours, resumed, alone = ((m, bnb.optim.AdamW8bit(m.parameters())) for m in models)
    for seed in range(2):
        records, _ = step(*ours, seed), step(*alone, seed)
        assert "all_gather" not in kinds(records) or layout == "zero1"
    checkpoint.save(tmp_path, *ours)
    checkpoint.load(tmp_path, *resumed)
    for run in (ours, resumed, alone):
        step(*run, 2)
    for model in models[:2]:
        assert_same_weights(model, plain, tolerance=1e-6)


@on_ranks(4)
def test_8_bit_blocks_that_a_cut_divides_are_still_right():
    plain = mlp(48, 200)
    runs = [(m, bnb.optim.AdamW8bit(m.parameters())) for m in (placed(plain, "both"), plain)]
    for seed in range(3):
        for run in runs:
            step(*run, seed)
    assert_same_weights(runs[0][0], plain, tolerance=1e-6)
