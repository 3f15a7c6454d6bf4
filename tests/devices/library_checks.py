"""Checks under other libraries. Each is skipped where its library is missing."""

import copy
from unittest import mock

import torch
from checks import assert_same, assert_split, batch, check, shared_folder
from helpers import assert_close, assert_same_gradients
from offload_checks import WITH_MEMORY, peak_memory

import spectp

REAL = "cuda", "cpu"
WITH_TRANSFORMERS = {"kinds": REAL, "needs": ("transformers", "accelerate")}
FAMILIES = (
    "LlamaForCausalLM GPT2LMHeadModel BertForMaskedLM MixtralForCausalLM Gemma2ForCausalLM "
    "BartForConditionalGeneration Qwen3MoeForCausalLM MambaForCausalLM"
)
MESHES = {"tensor ranks": (2, 1, 0), "context ranks": (1, 2, 0), "ZeRO-1": (1, 1, 1)}
MESHES |= {"ZeRO-3": (1, 1, 3), "offload": (1, 1, 2, True)}


def llama(**sizes):
    import tiny_models

    return tiny_models.build("LlamaForCausalLM", num_hidden_layers=1, **sizes)


def saved(model):
    model.save_pretrained(folder := shared_folder())
    torch.distributed.barrier(spectp.ProcessGroup().everyone.group)
    return folder


@check("transformers: families", **WITH_TRANSFORMERS)
def families(device):
    import tiny_models

    inputs = {name: value.to(device) for name, value in tiny_models.text_batch().items()}
    for name in FAMILIES.split():
        spectp.init_module(model := tiny_models.build(name).to(device))
        assert_split(model)
        spectp.verify(model, inputs)
        with torch.no_grad(), spectp.record_fallbacks() as fallbacks:
            model.bfloat16()(**inputs)
        assert not fallbacks, (name, fallbacks)


@check("transformers: generating", **WITH_TRANSFORMERS)
def generating(device):
    plain, ids = llama().eval(), batch(device, 2, 4)
    model = spectp.hf.from_pretrained(saved(plain), device=device)
    assert_same(model, plain.to(device), 0)
    assert_split(model)
    ways = [{}, {"num_beams": 2}, {"do_sample": True}]
    # On a GPU, generate compiles a static cache's steps into CUDA graphs by itself.
    for options in (*ways, {"cache_implementation": "static"}, {"cache_implementation": "static"}):
        torch.manual_seed(0)
        tokens = model.generate(ids, max_new_tokens=6, **options)
        torch.manual_seed(0)
        expected = plain.generate(ids, max_new_tokens=6, disable_compile=True, **options)
        assert torch.equal(tokens, expected), options


def trained_by_hand(model, ids, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
    return model


def on_meshes(name, **options):
    def register(function):
        for title, mesh in MESHES.items():
            mesh = dict(
                zip(("tp_degree", "cp_degree", "zero_stage", "offload"), mesh, strict=False)
            )
            check(f"{name}, {title}", mesh, ranks=2, **options)(function)
        return function

    return register


def data_ranks(mesh):
    return 2 // (mesh["tp_degree"] * mesh["cp_degree"])


@on_meshes("Trainer", **WITH_TRANSFORMERS)
def trainer(mesh, device):
    import transformers

    ids, folder = batch("cpu"), shared_folder()
    rows = [{"input_ids": row, "labels": row} for row in ids]
    for precision in ({}, {"bf16": True}):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(ids) // data_ranks(mesh),
            max_steps=3,
            save_steps=2,
            learning_rate=0.1,
            lr_scheduler_type="constant",
            optim="sgd",
            disable_tqdm=True,
            log_level="error",
            use_cpu=device.type == "cpu",
            **precision,
        )
        plain = trained_by_hand(llama().to(device), ids.to(device))
        for resume in (None, str(folder / "checkpoint-2")):
            run = spectp.hf.Trainer(model := llama(), arguments, train_dataset=rows, **mesh)
            run.remove_callback(transformers.PrinterCallback)
            run.train(resume_from_checkpoint=resume)
            assert_same(model, plain, 5e-3 if precision else 1e-4)
        loss = plain(ids.to(device), labels=ids.to(device)).loss.item()
        assert abs(run.evaluate(rows)["eval_loss"] - loss) < 0.02
        run.save_model(folder / "final")
    if mesh["tp_degree"] > 1 or mesh["zero_stage"] == 3:
        assert_split(model)


@on_meshes("Lightning", kinds=REAL, needs=("transformers", "lightning"))
def strategy(mesh, device):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, ids):
            self.log("loss", loss := self.model(ids, labels=ids).loss, sync_dist=True)
            assert loss.device.type == device.type
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, ids = Module(), batch("cpu")
    module.model, own = llama(), torch.empty(0, device=device).device
    run = lightning.Trainer(
        accelerator=device.type,
        strategy=spectp.lightning.Strategy(parallel_devices=[own] * 2, **mesh),
        max_epochs=3,
        gradient_clip_val=1.0,
        default_root_dir=shared_folder(),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    run.fit(module, torch.utils.data.DataLoader(ids, len(ids) // data_ranks(mesh)))
    assert_same(module.model, trained_by_hand(llama(), ids))


@check("quantised: layers", kinds=REAL, needs=("torchao", "bitsandbytes"))
def quantized_layers(device):
    from quantizers import assert_same_bits, assert_shared_out, network

    for format in "int8 int8-groups int8-dynamic float8 int4 nf4 nf4-double fp4 llm-int8".split():
        plain = network(format).to(device)
        model = network(format).to(device)
        spectp.init_module(model, example_inputs=torch.ones(1, 128, device=device))
        for rows in (1, 32):
            x = torch.randn(rows, 128).to(device)
            with torch.no_grad():
                assert_close(model(x), plain(x), 5e-3)
        assert_shared_out(model, plain)
        spectp.checkpoint.save(folder := shared_folder(), model)
        spectp.checkpoint.load(folder, other := network(format, seed=1).to(device))
        assert_same_bits(other, plain)


@check("quantised: QLoRA", kinds=REAL, needs=("transformers", "bitsandbytes", "peft"))
def qlora(device):
    import peft
    import transformers
    from quantizers import held_bytes

    folder, ids = saved(llama(hidden_size=128, intermediate_size=384, head_dim=64)), batch(device)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    lora = peft.LoraConfig(r=4, target_modules=r".*_proj", init_lora_weights=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=torch.empty(0, device=device).device
    )
    loaded = [
        spectp.hf.from_pretrained(folder, quantization_config=config, device=device, zero_stage=at)
        for at in (0, 3)
    ]
    adapted = []
    for model in (plain, *loaded):
        torch.manual_seed(0)
        adapted.append(model := peft.get_peft_model(model, copy.deepcopy(lora)).train())
        model(input_ids=ids, labels=ids).loss.backward()
    for model in adapted[1:]:
        assert held_bytes(model) < 0.7 * held_bytes(adapted[0])
        assert_same_gradients(model, adapted[0], tolerance=2e-3)


@check("quantised: rows in multiples of 16", ranks=3, kinds=REAL, needs=("torchao", "bitsandbytes"))
def quantized_rows(device):
    from quantizers import network

    plain, model = (network("int8-dynamic", hidden=352).to(device) for _ in range(2))
    spectp.init_module(model, mode="col")
    rows = [len(spectp.local_tensor(model[index].weight)) for index in (0, 2)]
    assert not any(count % 16 for count in rows) and rows[0] < 352, rows
    with torch.no_grad():
        x = torch.randn(32, 128).to(device)
        assert_close(model(x), plain(x), 5e-3)


@check(
    "quantised: loading reserves no whole model", kinds=REAL, needs=("transformers", "bitsandbytes")
)
def warm_up(device):
    import transformers

    folder = saved(llama(hidden_size=128, intermediate_size=384, head_dim=64))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    with mock.patch("transformers.modeling_utils.caching_allocator_warmup") as reserve:
        spectp.hf.from_pretrained(folder, quantization_config=config, device=device)
        assert not reserve.called
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
        assert reserve.called


def through_fabric(model, device):
    import lightning

    strategy = spectp.lightning.FabricStrategy(parallel_devices=[device] * 2, zero_stage=3)
    kind = "cuda" if device.type == "cuda" else "cpu"
    fabric = lightning.Fabric(accelerator=kind, strategy=strategy, devices=2)
    with mock.patch.object(type(fabric.accelerator), "setup_device"):  # the CPU's takes no other
        fabric.launch()
        fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        assert fabric.to_device(torch.nn.Linear(2, 2)).weight.device == device


def through_trainer(model, device):
    import transformers

    arguments = transformers.TrainingArguments(shared_folder(), use_cpu=device.type != "cuda")
    with mock.patch.object(type(arguments), "device", device):
        spectp.hf.Trainer(model, arguments, zero_stage=3)


@check(
    "Fabric moves only ZeRO-3's shards",
    through_fabric,
    ranks=2,
    kinds=WITH_MEMORY,
    needs=("lightning",),
)
@check(
    "Trainer moves only ZeRO-3's shards",
    through_trainer,
    ranks=2,
    kinds=WITH_MEMORY,
    needs=("transformers", "accelerate"),
)
def moving(set_up, device):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    with peak_memory(device) as peak:
        set_up(model, torch.empty(0, device=device).device)
    assert 0.45 < peak() / sum(p.nbytes for p in model.parameters()) < 0.6
