"""transformers' models with experts on expert ranks: loading, saving, adapters and generating."""

import copy

import peft
import pytest
import tiny_models
import torch
import torch.distributed as dist
from helpers import assert_close, assert_same_weights, each, on_ranks, rank
from safetensors.torch import load_file

import spectp
from spectp.deferred import tape
from spectp.hf import lazy_files

OPTIONS = {"num_hidden_layers": 1, "num_local_experts": 5, "initializer_range": 0.1}
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def build(name="Mixtral", **options):
    return tiny_models.build(f"{name}ForCausalLM", **OPTIONS | options)


def stacks(model):
    return [p for name, p in model.named_parameters() if "experts" in name and p.ndim == 3]


def step(model, optimizer, seeds):
    for seed in seeds:
        (model(**tiny_models.text_batch(2, seed=seed)).loss / len(seeds)).backward()
    optimizer.step()
    optimizer.zero_grad()


def step_both(pair, optimizers, pg):
    step(pair[0], optimizers[0], [pg.dp_local_rank()])
    step(pair[1], optimizers[1], range(pg.dp_world_size()))


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)


@each("name", ["Mixtral", "GptOss", "Llama4"], swept=["Llama4"])
@on_ranks(4)
def test_loading_reads_own_experts_and_export_gives_the_same_files(name, tmp_path):
    plain = build(name)
    if rank() == 0:
        plain.save_pretrained(tmp_path / "stock")
    dist.barrier()
    read, within, evaluate = [], lazy_files._within, tape.evaluate_all

    def no_stacks(slots):
        assert all(slot.like.ndim < 3 for slot in slots)
        return evaluate(slots)

    pg = spectp.ProcessGroup(tp_degree=2, ep_degree=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tape, "evaluate_all", no_stacks)
        patch.setattr(lazy_files, "_within", lambda *args: read.append(within(*args)) or read[-1])
        model = spectp.hf.from_pretrained(tmp_path / "stock", pg=pg, zero_stage=3)
    held = sum(spectp.local_tensor(parameter).numel() for parameter in model.parameters())
    assert sum(map(torch.numel, read)) == held < 0.31 * plain.num_parameters()
    assert_same_weights(model, plain, tolerance=0, floor=0)
    spectp.checkpoint.export(tmp_path / "ours", model)
    files = (load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "stock"))
    torch.testing.assert_close(*files, rtol=0, atol=0)


LAYOUTS = [
    ({"ep_degree": 4}, 3),
    ({"ep_degree": 2}, 3),
    ({"ep_degree": 2, "tp_degree": 2}, 1),
    ({"tp_degree": 1}, 2),
    ({"ep_degree": 2, "cp_degree": 2, "tp_degree": 1}, 1),
    ({"ep_degree": 2, "dp_replicate_degree": 2}, 0),
]


def adapted(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=TARGETS, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


@pytest.mark.sweep
@each("name", ["Mixtral", "GptOss", "Llama4"], swept=["GptOss", "Llama4"])
@each("has_adapter", [False, True], swept=[False])
@on_ranks(4)
def test_training_resumes_on_any_expert_degree(name, has_adapter, tmp_path):
    adapt = adapted if has_adapter else lambda model: model
    theirs = adamw(plain := adapt(build(name)))
    for index, (degrees, stage) in enumerate(LAYOUTS):
        pg, model = spectp.ProcessGroup(**degrees), build(name)
        model = adapt(model) if index % 2 else model
        spectp.init_module(model, pg=pg, zero_stage=stage)
        model = model if index % 2 else adapt(model)
        ours = adamw(model)
        if index:
            spectp.checkpoint.load(tmp_path, model, ours)
        with spectp.record_collectives() as records:
            step_both((model, plain), (ours, theirs), pg)
        gathers = (one for one in records if (one.kind, one.axis) == ("all_gather", "ep"))
        assert all(one.nbytes < 1000 for one in gathers)  # counts, and no expert
        assert_same_weights(model, plain, tolerance=1e-3)
        spectp.checkpoint.save(tmp_path, model, ours)
        if has_adapter:
            merged, expected = model.merge_and_unload(), copy.deepcopy(plain).merge_and_unload()
            assert_same_weights(merged, expected, tolerance=1e-3)
            batch = tiny_models.text_batch(seed=pg.dp_local_rank())
            assert_close(merged(**batch).loss, expected(**batch).loss)
        assert pg.mesh.ep == 1 or all(len(spectp.local_tensor(p)) <= 3 for p in stacks(model))


@pytest.mark.sweep
@pytest.mark.core
@on_ranks(4)
def test_ranks_finish_generating_at_different_times():
    for degrees, stage in LAYOUTS[1:4]:
        pg, model = spectp.ProcessGroup(**degrees), build()
        stage = 3 if pg.mesh.ep == 1 else stage
        spectp.init_module(model, pg=pg, zero_stage=stage)
        model, plain = adapted(model).eval(), adapted(build()).eval()
        ids = tiny_models.text_batch(1, 4, pg.dp_local_rank())["input_ids"]
        length = 1 + 2 * pg.dp_local_rank()
        options = {"input_ids": ids, "max_new_tokens": length, "min_new_tokens": length}
        assert model.generate(**options).equal(plain.generate(**options))
        dist.barrier()  # in which this rank serves nobody
        with model.disable_adapter(), plain.disable_adapter():
            assert model.generate(**options).equal(plain.generate(**options))


@each("implementation", ["eager", "batched_mm", "grouped_mm"], swept=["batched_mm"])
@on_ranks(2)
def test_each_implementation_with_activation_checkpointing(implementation):
    model, plain = (build("GptOss", num_hidden_layers=2) for _ in range(2))
    spectp.init_module(model, pg=(pg := spectp.ProcessGroup(ep_degree=2)), zero_stage=3)
    model.set_experts_implementation(implementation)
    model.gradient_checkpointing_enable()
    step_both((model, plain), (adamw(model), adamw(plain)), pg)
    assert_same_weights(model, plain, tolerance=1e-3)


@pytest.mark.sweep
@on_ranks(4)
def test_zero_alone_leaves_experts_split_over_tensor_ranks():
    listed = tiny_models.build(
        "SwitchTransformersForConditionalGeneration",
        router_jitter_noise=0.0,
        decoder_start_token_id=1,
    )
    for plain in build(), listed:
        model, pg = copy.deepcopy(plain), spectp.ProcessGroup(tp_degree=2)
        spectp.init_module(model, pg=pg, zero_stage=3)
        with spectp.record_collectives() as records:
            step_both((model, plain), (adamw(model), adamw(plain)), pg)
        assert_same_weights(model, plain, tolerance=1e-3)
        gathers = (one.nbytes for one in records if (one.kind, one.axis) == ("all_gather", "tp"))
        assert sum(gathers) < 0.05 * 4 * plain.num_parameters()


@pytest.mark.sweep
@on_ranks(2)
def test_inductor_compiles_blocks_with_adapters():
    torch._dynamo.reset()
    model, plain = (build(num_hidden_layers=2) for _ in range(2))
    spectp.init_module(model, pg=(pg := spectp.ProcessGroup(ep_degree=2)), zero_stage=3)
    model, plain = adapted(model), adapted(plain)
    model.gradient_checkpointing_enable()
    for block in model.base_model.model.model.layers:
        block.compile()
    optimizers = adamw(model), adamw(plain)
    for _ in range(3):
        step_both((model, plain), optimizers, pg)
    assert_same_weights(model, plain, tolerance=1e-3)
