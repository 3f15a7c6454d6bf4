"""The row and col modes, hand-written plans, ties and check_module."""

import copy

import pytest
import tiny_models
import torch
from helpers import (
    along,
    assert_close,
    assert_same_gradients,
    assert_sharded,
    is_split,
    kinds,
    mlp,
    on_ranks,
    with_twin,
    world,
)
from torch import nn

import spectp
from spectp import ComputePattern, ComputeSpec, ReplicaSpec, ShardError
from spectp.testing import assert_shard_equal

pytestmark = pytest.mark.core
TP1D = ComputeSpec(ComputePattern.TP1D)


def compare_step(model, plain, *args, **kwargs):
    outputs = [net(*args, **kwargs) for net in (model, plain)]
    logits = [getattr(output, "logits", output) for output in outputs]
    losses = [
        getattr(output, "loss", None) or one.square().sum()
        for output, one in zip(outputs, logits, strict=True)
    ]
    assert_close(*logits)
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("mode", ["row", "col"])
@on_ranks(1, 4)
def test_linear(mode):
    model, plain = with_twin(nn.Linear(4, 8), mode=mode)
    assert model.weight.dist_spec == along(-1 if mode == "row" else 0)
    assert model.bias.dist_spec == (ReplicaSpec() if mode == "row" else along(0))
    assert model.weight.compute_spec == TP1D
    assert spectp.local_tensor(model.weight).numel() == 32 // world()
    compare_step(model, plain, torch.randn(2, 4))


@pytest.mark.parametrize("modes", [("row", "row"), ("col", "col"), ("row", "col"), ("col", "row")])
@on_ranks(1, 4)
def test_a_stack_in_mixed_modes(modes):
    plain = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 8), nn.LayerNorm(8))
    nn.init.normal_(plain[2].weight)
    model = copy.deepcopy(plain)
    spectp.init_module(model, mode=modes[0], recursive=False)
    assert not any(map(is_split, model.parameters()))
    for layer, mode in zip(model, modes, strict=False):
        spectp.init_module(layer, mode=mode, recursive=False)
    assert model[0].weight.dist_spec == along(0 if modes[0] == "row" else -1)
    spectp.check_module(model)
    compare_step(model, plain, torch.randint(20, (3, 5)))


@pytest.mark.sweep
@pytest.mark.parametrize("modes", [("row", "row"), ("col", "col"), ("col", "row")])
@on_ranks(1, 4)
def test_bert_classifier(modes):
    plain = tiny_models.build("BertForSequenceClassification", num_labels=2)
    model = copy.deepcopy(plain)
    spectp.init_module(model, mode=modes[0])
    spectp.init_module(model.bert.encoder, mode=modes[1])
    assert_sharded(model)
    compare_step(model, plain, **tiny_models.text_batch() | {"labels": torch.tensor([0, 1, 1])})


@on_ranks(1, 2)
def test_tied_parameters_and_check_module():
    with spectp.ShardInitContext(device=torch.device("cpu")):
        model = tiny_models.build("BertForMaskedLM")
    head, pg = model.cls.predictions, spectp.ProcessGroup()
    assert all(isinstance(p, spectp.SpecParameter) and not is_split(p) for p in model.parameters())
    assert set(head.decoder.bias.shared_param_modules) == {head, head.decoder}
    spectp.init_module(model, TP1D, pg=pg, recursive=True, mode="row")
    assert head.decoder.weight is model.bert.embeddings.word_embeddings.weight
    assert head.decoder.weight.dist_spec == along(-1)  # the last holder's
    spectp.check_module(model, pg=pg, replicas=True)
    head.bias.set_tensor_spec(along(0), TP1D)
    with pytest.raises(
        ShardError, match=r"(?s)'bias' of Linear is incorrectly sharded.*PredictionHead"
    ):
        spectp.check_module(head.decoder, pg=pg, recursive=False)
    compare_step(model, tiny_models.build("BertForMaskedLM"), **tiny_models.text_batch())


@on_ranks(2)
def test_output_replicate_gives_a_plain_result():
    gathering = ComputeSpec(ComputePattern.TP1D, output_replicate=True)
    for layer, x in ((nn.Linear(4, 8), torch.randn(2, 4)), (nn.Embedding(5, 4), torch.tensor([4]))):
        assert is_split(with_twin(layer, mode="col")[0](x))
        model, plain = with_twin(layer, compute_spec=gathering, mode="col")
        assert type(model(x)) is torch.Tensor
        compare_step(model, plain, x)


@on_ranks(2)
def test_a_written_plan_costs_four_collectives_a_layer():
    plan = {
        "*": "replicate",
        "*.self.[qkv]*": "col",
        "*.intermediate.dense": "col",
        "*.output.dense": "row",
    }
    counts = []
    for layers in (1, 2):
        model, plain = with_twin(
            tiny_models.build("BertForMaskedLM", num_hidden_layers=layers), mode="row", plan=plan
        )
        with spectp.record_collectives() as records:
            model(**tiny_models.text_batch()).loss.backward()
        counts.append(kinds(records))
        model.zero_grad()
        compare_step(model, plain, **tiny_models.text_batch())
    assert counts == [["all_reduce"] * 4, ["all_reduce"] * 8]


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.offset = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return x @ self.kernel + self.offset


@on_ranks(2)
def test_register_module():
    spectp.register_module(
        Transposed, row={"kernel": 0, "offset": None}, col={"kernel": 1, "offset": 0}
    )
    model, plain = with_twin(Transposed(), mode="col")
    assert_shard_equal(model.kernel, plain.kernel, along(1))
    compare_step(model, plain, torch.randn(3, 4))
    model.offset.set_dist_spec(ReplicaSpec())
    with pytest.raises(ShardError, match="incorrectly sharded"):
        spectp.check_module(model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "rows"}, "unknown mode 'rows'"),
        ({"plan": {"0": "col", "fc9": "row"}}, "'fc9' matches nothing"),
        ({"plan": {"0": "column"}}, "'column' is not"),
        ({"plan": {"0.weight": spectp.ShardSpec([0], [3])}}, "plan entry '0.weight'"),
        ({"mode": "row", "compute_spec": ComputeSpec(ComputePattern.TP2D)}, "contradicts"),
        ({"mode": "2.5d"}, "depth x q x q"),
        ({"example_inputs": torch.ones(2, 5)}, "fails on example_inputs"),
    ],
)
@on_ranks(2)
def test_bad_arguments_leave_the_model_alone(options, words):
    model = mlp()
    with pytest.raises(ShardError, match=words):
        spectp.init_module(model, **options)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
