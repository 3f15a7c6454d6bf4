"""Timing, the models that the benchmarks share, and the page that they write to."""

import os
import re
import statistics
import time
import warnings
from datetime import date
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import spectp

DOCS = Path(__file__).parents[2] / "docs"
BERT = "google-bert/bert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
os.environ.setdefault("LOCAL_SIZE", "2")  # DeepSpeed crashes without it


def on_ranks(function, *args, ranks=2):
    return spectp.spawn(function, ranks, *args, threads=1)


def take_turns(systems, rounds, warm_up=2):
    """Each system's results while warming up, and its seconds in each round."""
    results = {name: [run() for _ in range(warm_up)] for name, run in systems.items()}
    seconds = {name: [] for name in systems}
    for _ in range(rounds):
        for name, run in systems.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return results, seconds


def speed_up(seconds, name, over):
    """The median, least and greatest of the rounds' ratios."""
    ratios = [theirs / ours for ours, theirs in zip(seconds[name], seconds[over], strict=True)]
    return statistics.median(ratios), min(ratios), max(ratios)


def one_process(run, threads=1):
    """Runs on the first rank while the others wait, idle."""

    def alone():
        if dist.get_rank() == 0:
            torch.set_num_threads(threads)
            result = run()
            torch.set_num_threads(1)
            return result
        return None

    return alone


def bert():
    no_dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
    return transformers.BertForMaskedLM.from_pretrained(BERT, **no_dropout).train()


def llama(layers=16, width=768, **sizes):
    torch.manual_seed(0)
    defaults = {
        "intermediate_size": width * 8 // 3,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    }
    config = transformers.LlamaConfig(
        hidden_size=width, num_hidden_layers=layers, **defaults | sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def save_experts(folder):
    """A Qwen3-MoE of 111M parameters, nine tenths of them in 4 x 64 experts."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 8000, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "use_cache": False}
    sizes |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    if dist.get_rank() == 0:
        transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).save_pretrained(
            folder
        )
    dist.barrier()


def with_experts(folder):
    """Ways to load that model on 2 ranks, each as a function."""

    def ours(**degrees):
        pg = spectp.ProcessGroup(tp_degree=1, **degrees)
        return spectp.hf.from_pretrained(folder, pg=pg, zero_stage=3).train()

    def theirs(**sizes):
        config = transformers.distributed.DistributedConfig(fsdp_size=2, **sizes)
        kind = transformers.Qwen3MoeForCausalLM
        return kind.from_pretrained(folder, distributed_config=config).train()

    return {
        "FSDP2": theirs,
        "transformers' expert parallelism": lambda: theirs(ep_size=2),
        "spectp, ZeRO-3 alone": ours,
        "spectp": lambda: ours(ep_degree=2),
    }


def experts_step(model):
    return TrainingStep(model, token_batch(2, seed=dist.get_rank(), high=8000))


def sharded(model, **options):
    spectp.init_module(model, **options)
    held = sum(spectp.local_tensor(p).numel() for p in model.parameters())
    assert held < (1 / dist.get_world_size() + 0.1) * sum(p.numel() for p in model.parameters())
    return model


def bert_on_dtensor():
    """The plan an expert writes by hand, with the tie restored afterwards."""
    from torch.distributed.tensor import Replicate, init_device_mesh, parallel

    model, columns, rows = bert(), parallel.ColwiseParallel, parallel.RowwiseParallel
    styles = {
        f"bert.encoder.layer.*.{name}": columns()
        for name in ("attention.self.[qkv]*", "intermediate.dense")
    }
    styles |= {
        f"bert.encoder.layer.*.{name}.dense": rows() for name in ("attention.output", "output")
    }
    styles["bert.embeddings.word_embeddings"] = rows(input_layouts=Replicate())
    styles["cls.predictions.decoder"] = columns(use_local_output=False)
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), styles)
    decoder = model.get_output_embeddings()
    decoder.weight, model.cls.predictions.bias = model.get_input_embeddings().weight, decoder.bias
    return model


def bert_on_fsdp():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model, mesh = bert(), init_device_mesh("cpu", (2,))
    for layer in model.bert.encoder.layer:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def token_batch(rows, length=128, seed=0, high=30000):
    return torch.randint(high, (rows, length), generator=torch.Generator().manual_seed(seed))


class TrainingStep:
    def __init__(self, model, ids):
        self.model, self.ids = model, ids
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def __call__(self):
        logits = self.model(input_ids=self.ids).logits
        loss = F.cross_entropy(logits.flatten(0, 1), self.ids.flatten())
        del logits
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def dtensor_step(ids, prepare=lambda model: model):
    from torch.distributed.tensor.parallel import loss_parallel

    step = TrainingStep(prepare(bert_on_dtensor()), ids)
    return step, loss_parallel()(step.__call__)


def compiled(model, **options):
    model.forward = torch.compile(model.forward, dynamic=False, **options)
    return model


def decoding(model, tokens=32, **options):
    options |= {
        "min_new_tokens": tokens,
        "max_new_tokens": tokens,
        "do_sample": False,
        "pad_token_id": 0,
    }
    return lambda: model.generate(torch.arange(100, 116).unsqueeze(0), **options).tolist()


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def processor():
    """Virtual machines often hide the model, so PROCESSOR can give it."""
    found = torch.cpu.get_capabilities()["cpu_name"]
    return os.environ.get("PROCESSOR") or f"{found} ({torch.backends.cpu.get_cpu_capability()})"


def publish(page, name, text):
    """Replaces what stands between the page's two markers of that name."""
    if page == "benchmarks.md":
        text += f"\n\nMeasured on: {processor()}, {date.today()}."
    print(text, flush=True)
    path, start, end = DOCS / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    pattern = re.compile(f"{start}.*{end}", re.DOTALL)
    path.write_text(pattern.sub(lambda _: f"{start}\n{text}\n{end}", path.read_text()))
