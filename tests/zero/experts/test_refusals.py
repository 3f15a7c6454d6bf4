"""What expert ranks refuse, and which modules they leave alone."""

import copy

import pytest
import torch
from expert_models import Looped, Model, tokens
from helpers import assert_close, mlp, on_ranks, rank
from torch import nn

import spectp
from spectp.spec.mesh import Mesh


def test_degrees_that_do_not_divide():
    with pytest.raises(spectp.ShardError, match="ep_degree=4 does not divide the 6 data x context"):
        Mesh(1, 3, cp=2, ep=4)
    with pytest.raises(spectp.ShardError, match=r"2 data x context rank\(s\) of one copy"):
        Mesh(1, 4, dp_replicate=2, ep=4)
    with pytest.raises(spectp.ShardError, match="ep_degree must be a positive integer"):
        Mesh(1, ep=0)


class Normalising(Looped):
    def forward(self, x, chosen, scales):
        return super().forward(x, chosen, scales / scales.sum(1, keepdim=True))


class Centring(Looped):
    def forward(self, x, chosen, scales):
        return super().forward(x - x.mean(0), chosen, scales)


class Noisy(Looped):
    def expert(self, number, x):
        return nn.functional.dropout(super().expert(number, x), 0.5, self.training)


@on_ranks(2)
def test_a_model_without_experts():
    pg = spectp.ProcessGroup(ep_degree=2)
    listed, convolution = nn.ModuleList(mlp() for _ in range(4)), nn.Conv1d(3, 4, 3)
    for model in mlp(), listed, convolution, *map(Model, (Normalising, Centring, Noisy)):
        with pytest.raises(spectp.ShardError, match=r"has no experts to split.*zero_stage=3"):
            spectp.init_module(model, pg=pg, zero_stage=3)
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    with pytest.raises(spectp.ShardError, match="with ep_degree they share their experts"):
        spectp.init_module(Model(), pg=pg, zero_stage=None)


class Residual(nn.Module):
    """What it adds is not weighted by the router, so it must run where the tokens are."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *args, **kwargs):
        return self.inner(x, *args, **kwargs) + x.sin()


@on_ranks(2)
def test_a_wrapper_that_cannot_run_among_the_experts():
    model = copy.deepcopy(plain := Model())
    spectp.init_module(model, pg=spectp.ProcessGroup(ep_degree=2))
    for block in (*model.blocks, *plain.blocks):
        block.experts = Residual(block.experts)
    with spectp.record_collectives() as records:
        assert_close(model(tokens(rank())), plain(tokens(rank())))
    assert [record.kind for record in records].count("all_to_all") == 4


@on_ranks(2)
def test_calls_that_cannot_be_routed():
    plain = Model(layers=1).blocks[0].experts
    spectp.init_module(experts := copy.deepcopy(plain), pg=spectp.ProcessGroup(ep_degree=2))
    x, chosen, scales = tokens(rank())[0], torch.arange(5)[:, None], torch.ones(5, 1)
    with pytest.raises(spectp.ShardError, match="routed to an expert that is not among the 5"):
        experts(x, chosen + rank(), scales)
    with pytest.raises(spectp.RankError, match="tokens of different dtypes"):
        experts(x.double() if rank() else x, chosen, scales)
    experts.is_merged = bool(rank())
    with pytest.raises(spectp.RankError, match="set up differently"):
        experts(x, chosen, scales)
    del experts.is_merged
    assert_close(experts(x, chosen, scales), plain(x, chosen, scales))
    whole_numbers = scales.long()  # which no convention knows, so the experts are gathered
    assert_close(experts(x, chosen, whole_numbers), plain(x, chosen, whole_numbers))
