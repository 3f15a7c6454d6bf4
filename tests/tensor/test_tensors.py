"""A sharded tensor is the whole tensor: the ways in which a shard could leak or a write be lost."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import (
    along,
    assert_close,
    assert_same_gradients,
    is_split,
    kinds,
    mlp_pair,
    on_ranks,
    rank,
    shard,
)
from torch import nn

import spectp
from spectp.testing import assert_shard_equal
from spectp.zero.all_gather import identity


@on_ranks(2)
def test_describing_a_tensor_never_communicates():
    tensor = shard(torch.randn(5, 4), 0)
    with spectp.record_collectives() as records:
        assert (tensor.shape, tensor.dtype, tensor.numel(), len(tensor)) == (
            (5, 4),
            torch.float32,
            20,
            5,
        )
        assert "ShardSpec([0], [2])" in repr(tensor)
        assert "shape=[4]" in repr(tensor[3])
    assert not records


@on_ranks(3)
def test_values_come_out_whole():
    plain = torch.randn(5, 4)
    tensor = shard(plain, 0)
    assert tensor.tolist() == plain.tolist()
    assert (tensor.numpy() == plain.numpy()).all()
    assert tensor[4, 1].item() == plain[4, 1].item()
    assert torch.equal(tensor, plain)
    assert torch.equal(torch.empty(5, 4).copy_(tensor), plain)
    assert spectp.full_tensor(plain) is plain is spectp.local_tensor(plain)
    twin = copy.deepcopy(tensor)
    tensor.zero_()
    assert_shard_equal(twin, plain, along(0))


@on_ranks(2)
def test_a_shard_is_never_passed_off_as_the_whole():
    tensor = shard(torch.randn(4, 4), 0)
    for expose in (
        tensor.data_ptr,
        tensor.untyped_storage,
        lambda: torch.from_dlpack(tensor),
        lambda: torch.save(tensor, io.BytesIO()),
        lambda: dist.all_reduce(tensor),
        lambda: setattr(torch.zeros(4, 4), "data", tensor),
    ):
        with pytest.raises(spectp.ShardError, match="full_tensor"):
            expose()


@on_ranks(2, 3)
def test_writes_through_views_reach_the_tensor():
    plain = torch.randn(7, 4)
    tensor = shard(plain, 0)
    rows = [t.data[5] for t in (tensor, plain)]
    for t, row in zip((tensor, plain), rows, strict=True):
        t.add_(1)
        row.mul_(2)
        t.view(-1)[3:9].fill_(7)
        torch._foreach_add_([t[0], t[1]], [t[2], t[6]])
        torch.sort(t * 1, 0, out=(t, torch.empty(7, 4, dtype=torch.int64)))
    assert_shard_equal(tensor, plain, along(0))
    assert_shard_equal(*rows)


@on_ranks(2)
def test_data_assignment_keeps_the_spec():
    parameter = spectp.SpecParameter(
        torch.zeros(6, 2), spec=spectp.TensorSpec(spectp.ProcessGroup(), along(0))
    )
    for value in (torch.randn(6, 2), torch.randn(6, 2, dtype=torch.float64), torch.randn(9, 2)):
        parameter.data = value
        assert_shard_equal(parameter, value, along(0))
        assert spectp.local_tensor(parameter).untyped_storage().nbytes() < value.nbytes


@on_ranks(2)
def test_modifying_a_saved_tensor_is_still_an_error():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def through_a_view_without_gradients(x):
        with torch.no_grad():
            for _ in range(2):  # the second takes the shortcut
                view = x.detach().transpose(0, 1)
            view.mul_(2)

    for use in (attend, torch.sin):
        for write in (
            lambda x: x.mul_(2),
            lambda x: x[:, 0].zero_(),
            through_a_view_without_gradients,
        ):
            x = shard(torch.randn(2, 4, 3, 2, requires_grad=True), 1) * 1
            result = use(x)
            write(x)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                result.sum().backward()

    base = shard(torch.randn(4, 4), 0)
    with torch.no_grad():
        _, view = base.t(), base.t()
    result = view * torch.ones(4, requires_grad=True)
    base.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@on_ranks(2)
def test_plain_tensors_get_plain_gradients():
    scale, values = torch.randn(4, requires_grad=True), torch.randn(5, 4)
    seen = []
    scale.register_hook(seen.append)
    for dim in (0, 1):
        scale.grad = None
        (shard(values, dim) * scale).sum().backward()
        assert type(scale.grad) is type(seen[-1]) is torch.Tensor
        torch.testing.assert_close(scale.grad, values.sum(0))


@on_ranks(2)
def test_uses_of_one_input_share_their_backward_all_reduce():
    weights = [torch.randn(4, 2, 3) for _ in range(3)]
    x = torch.randn(5, 4, requires_grad=True)
    loss = sum(torch.einsum("sd,dhk->shk", x, shard(w, 1)) for w in weights).square().sum()
    with spectp.record_collectives() as records:
        (grad,) = torch.autograd.grad(loss, x)
    assert kinds(records) == ["all_reduce"]
    plain = sum(torch.einsum("sd,dhk->shk", x, w) for w in weights).square().sum()
    assert_close(grad, torch.autograd.grad(plain, x)[0])


@on_ranks(2)
def test_an_input_that_changed_is_not_taken_from_the_cache():
    model, plain = mlp_pair()
    for net in (model, plain):
        torch.manual_seed(1)
        x = torch.randn(3, 6, requires_grad=True) * 1
        net[0](x)
        net(x.mul_(2)).sum().backward()
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_torch_func_and_scripted_functions():
    model, plain = mlp_pair()
    x = torch.randn(3, 6)
    assert_close(*(torch.func.grad(lambda x, net=net: net(x).sum())(x) for net in (model, plain)))
    scripted = torch.jit.CompilationUnit("def total(x):\n  return x.sum(0) / x.size(0)\n").total
    assert_close(scripted(shard(x, 0)), x.mean(0))


@on_ranks(2)
def test_equal_indices_of_other_types_are_other_calls():
    values = torch.randn(3, 4)
    tensor = shard(values, 1)
    with torch.no_grad():
        for index in (1, 1, 1, True, torch.tensor([1]), (slice(None), None), (slice(None), None)):
            assert_shard_equal(tensor[index], values[index])


@on_ranks(2)
def test_shortcuts_stand_aside_for_autocast_and_size_arguments():
    model, plain = mlp_pair()
    x, values = torch.randn(3, 6), torch.randn(8, 2)
    with torch.no_grad():
        for _ in range(2):
            assert_close(model(x), plain(x))
            assert_shard_equal(
                shard(values, 0).unflatten(0, (4, -1)), values.unflatten(0, (4, -1)), along(0)
            )
            with torch.autocast("cpu"):
                assert_close(model(x), plain(x), 2e-2)


@pytest.mark.parametrize("through_a_view", [False, True])
@on_ranks(2)
def test_a_repeated_write_without_gradients_lands_and_is_noticed(through_a_view):
    values, other = torch.randn(5, 4), torch.rand(5, 4) + 1
    tensor = shard(values, 0)
    for operand in (shard(other, 0), shard(other, 1), other):
        for _ in range(3):  # where the layouts agree, the second and third take the shortcut
            with torch.no_grad():
                alias = tensor.t().t() if through_a_view else tensor
            result = alias * torch.ones(4, requires_grad=True)
            with torch.no_grad():
                assert tensor.addcdiv_(operand, operand, value=0.5).lerp_(operand, 0.1) is tensor
            values.add_(0.5).lerp_(other, 0.1)
            assert_shard_equal(alias, values, along(0))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                result.sum().backward()


@pytest.mark.parametrize("dead", ["leaf", "activation"])
@on_ranks(2)
def test_uses_share_an_all_reduce_whatever_has_died_on_one_rank(dead):
    values = torch.randn(4, 6)
    tensor, leaf = shard(values, 0), torch.ones(6, requires_grad=True)
    earlier, hidden = tensor * (leaf * 3), leaf * 2
    first = tensor * hidden
    if dead == "leaf":
        other = tensor * torch.ones(6, requires_grad=True)
    else:
        other = torch.autograd.grad(earlier.sum(), leaf)
    if rank() == 0:  # what is alive differs between ranks
        del other, earlier
    loss = (first + tensor * hidden).sum()
    with spectp.record_collectives() as records:
        loss.backward()
    assert kinds(records) == ["all_reduce"]
    assert_close(leaf.grad, 4 * values.sum(0))


def test_a_new_shard_at_a_dead_one_s_address_is_told_apart():
    seen = [identity(torch.ones(1)) for _ in range(100)]
    assert len({address for address, _ in seen}) < len(seen)
    assert all(seen.count(one) == 1 for one in seen)
    assert identity(tensor := torch.ones(2)) == identity(tensor) != identity(tensor.detach())


@on_ranks(2)
def test_set_dist_spec_keeps_identity_gradient_and_hooks():
    with spectp.ShardInitContext():
        layer = nn.Linear(4, 6)
    weight, calls = layer.weight, []
    weight.register_hook(calls.append)
    layer(torch.ones(1, 4)).sum().backward()
    value, view = weight.detach().clone(), weight[0]
    for spec in (along(0), along(-1), spectp.ReplicaSpec()):
        weight.set_dist_spec(spec)
        assert layer.weight is weight
        assert weight.dist_spec == spec
        assert_shard_equal(weight, value, spec)
        layer(torch.ones(1, 4)).sum().backward()
    assert len(calls) == 4
    assert torch.equal(weight.grad, torch.full((6, 4), 4.0))
    assert torch.equal(view, value[0])


@on_ranks(4)
def test_dtensor_both_ways():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    plain = torch.randn(5, 6, requires_grad=True)
    dtensor = spectp.to_dtensor(tensor := shard(plain, 0))
    assert dtensor.placements == (Shard(0),)
    assert torch.equal(dtensor.full_tensor(), plain)
    spectp.from_dtensor(dtensor * 2).sum().backward()
    assert_shard_equal(tensor.grad, torch.full((5, 6), 2.0), along(0))

    mesh = init_device_mesh("cpu", (2, 2))
    assert spectp.ProcessGroup.from_device_mesh(mesh).dp_local_rank() == rank() // 2
    back = spectp.from_dtensor(distribute_tensor(plain.detach(), mesh, [Replicate(), Shard(1)]))
    assert is_split(back)
    assert_shard_equal(back, plain, spectp.ShardSpec([1], [2]))
    with pytest.raises(spectp.ShardError, match="cannot express"):
        spectp.to_dtensor(shard(torch.ones(8), spectp.ShardSpec([0], [4], segments=[2])))
