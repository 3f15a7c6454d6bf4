"""A split model, given to a framework's own way of spreading one."""

import accelerate
import lightning
import pytest
import tiny_models
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import spectp


def attempts(model, folder):
    arguments = transformers.TrainingArguments(folder, use_cpu=True)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False)
    module = lightning.LightningModule()
    module.model, module.predict_step = model, lambda *_: None
    yield "hf.parallel", lambda: transformers.Seq2SeqTrainer(model, arguments)
    yield "hf.Accelerator", lambda: accelerate.Accelerator(cpu=True).prepare(model)
    yield "zero.data_parallel", lambda: DistributedDataParallel(model, init_sync=False)
    yield "zero.ShardedModel", lambda: FullyShardedDataParallel(model, device_id="cpu")
    yield "zero.ShardedModel", lambda: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    yield "FabricStrategy", lambda: fabric.setup(model)
    yield "lightning.Strategy", lambda: trainer.predict(module, [0])


@pytest.mark.parametrize("split", [spectp.init_module, spectp.zero.ShardedModel])
def test_each_is_refused_at_once_with_the_class_to_use(split, tmp_path):
    def job():
        model = tiny_models.build("LlamaForCausalLM", num_hidden_layers=1)
        ids = tiny_models.text_batch(2)["input_ids"]
        split(model)
        expected = model(ids).logits
        for advice, attempt in attempts(model, tmp_path):
            with pytest.raises(spectp.ShardError, match=advice):
                attempt()
        assert model(ids).logits.equal(expected)

    spectp.spawn(job, 2, timeout=200, threads=1)
