"""`spectp plan --devices` against the measured peak of the same step, and what it costs itself.

`estimates.py cuda` compares on a GPU instead.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO

import common
import torch
import transformers
from peaks import peak_of, peak_on_gpu, return_freed_tensors

import spectp
from spectp.cli import main

DEVICE = (*sys.argv[1:], "cpu")[0]
SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 16000}
LLAMA = SIZES | {"intermediate_size": 1376, "num_key_value_heads": 4}
MODELS = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": LLAMA | {"sliding_window": 256},
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 4, "num_hidden_layers": 4},
    "Qwen3MoeForCausalLM": LLAMA
    | {"num_experts": 32, "moe_intermediate_size": 256, "num_hidden_layers": 4},
    "GPT2LMHeadModel": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "BertForMaskedLM": SIZES | {"intermediate_size": 2048},
    "T5ForConditionalGeneration": {"num_layers": 4, "decoder_start_token_id": 0},
}
# The model, the layout (tensor, context, data, ZeRO stage, perhaps expert), batch, tokens, options.
CASES = [
    ("LlamaForCausalLM", (1, 1, 1, 0), 1, 1024, "--train"),
    ("LlamaForCausalLM", (1, 2, 1, 0), 1, 2048, "--train"),
    ("LlamaForCausalLM", (1, 1, 2, 3), 1, 1024, "--train --checkpointing"),
    ("LlamaForCausalLM", (2, 1, 1, 0), 1, 1024, "--lora 16"),
    ("LlamaForCausalLM", (2, 1, 1, 0), 2, 2048, ""),
    ("MistralForCausalLM", (2, 2, 1, 0), 1, 2048, "--train"),
    ("MixtralForCausalLM", (2, 1, 1, 0), 1, 1024, "--train"),
    ("MixtralForCausalLM", (1, 1, 2, 3), 1, 1024, "--train"),
    ("MixtralForCausalLM", (1, 1, 2, 0, 2), 1, 1024, "--train"),
    ("Qwen3MoeForCausalLM", (1, 1, 2, 3, 2), 1, 1024, "--train"),
    ("Qwen3MoeForCausalLM", (1, 2, 2, 3, 2), 1, 1024, "--train --checkpointing"),
    ("Qwen3MoeForCausalLM", (2, 1, 2, 1, 2), 1, 1024, "--train"),
    ("GPT2LMHeadModel", (2, 1, 1, 0), 1, 1024, "--train"),
    ("BertForMaskedLM", (1, 1, 2, 2), 2, 512, "--train"),
    ("T5ForConditionalGeneration", (1, 1, 2, 1), 2, 256, "--train"),
]


def save_config(name, folder, **sizes):
    config = getattr(transformers, name).config_class(architectures=[name], **sizes)
    config.save_pretrained(folder)
    return config


def estimate(folder, layout, batch, tokens, options):
    words = f"--devices {layout[0] * layout[1] * layout[2]} --tp {layout[0]} --batch {batch}"
    words += f" --tokens {tokens} --kernels {'cpu' if DEVICE == 'cpu' else 'gpu'} --json {options}"
    with redirect_stdout(StringIO()) as out:
        main(["plan", folder, *words.split()])
    found = json.loads(out.getvalue())["layouts"]
    return next(one for one in found if tuple(one.values())[:5] == (*layout, 1)[:5])


def measure(name, config, code, batch, tokens, options):
    """Two steps, set up by the line that the command has printed."""
    return_freed_tensors()
    model = getattr(transformers, name)(config).train(bool(options))
    if "--checkpointing" in options:
        model.gradient_checkpointing_enable()
    if "--lora" in options:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    exec(code, scope := {"spectp": spectp, "torch": torch, "model": model.to(DEVICE)})
    model, ids = scope["model"], common.token_batch(batch, tokens, high=1000).to(DEVICE)
    optimizer = scope.get("optimizer") or torch.optim.AdamW(model.parameters())
    held = sum(spectp.local_tensor(p).nbytes for p in model.parameters())

    def steps(ids):
        for _ in range(2 if options else 0):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            options or model(ids, logits_to_keep=1)

    steps(ids[:, :8].clone())  # code that loads on first use is no part of it
    for stepper in (optimizer, getattr(optimizer, "optim", optimizer)):
        stepper.state.clear()
    return held + (peak_of if DEVICE == "cpu" else peak_on_gpu)(lambda: steps(ids))


def of_70b(folder):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    save_config("LlamaForCausalLM", folder, dtype="bfloat16", **sizes)
    words = "--devices 8 --memory 80GB --tokens 32768 --batch 1 --train"
    for more in ("", " --lora 16 --checkpointing --quantize int4"):
        start, command = time.perf_counter(), [sys.executable, "-m", "spectp", "plan", folder]
        with subprocess.Popen(command + (words + more).split(), stdout=subprocess.DEVNULL) as run:
            _, code, usage = os.wait4(run.pid, 0)
        assert code == 0
        yield f"{time.perf_counter() - start:.0f} s and {usage.ru_maxrss / 1e6:.1f} GB"


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        costs = list(of_70b(folder)) if DEVICE == "cpu" else None
        for name, layout, batch, tokens, options in CASES:
            config = save_config(name, folder, **MODELS[name])
            found = common.on_ranks(estimate, folder, layout, batch, tokens, options, ranks=1)[0]
            arguments = name, config, found["code"], batch, tokens, options
            peak = max(
                common.on_ranks(measure, *arguments, ranks=layout[0] * layout[1] * layout[2])
            )
            sizes = (f"{size / 1e6:.0f}" for size in (found["peak_bytes"], peak))
            shown = "{} x {} x {}, ZeRO {}".format(*layout)
            shown += "".join(f", {ranks} expert ranks" for ranks in layout[4:])
            what = name, shown, f"{batch} x {tokens} {options}"
            rows.append([*what, *sizes, f"{found['peak_bytes'] / peak - 1:+.0%}"])
            print(*rows[-1], file=sys.stderr)
    head = ["model", "tensor x context x data", "work", "estimate, MB", "measured, MB", "error"]
    text = "\n\nFor a 70B Llama on 8 devices the command takes {}; with adapters and int4, {}."
    text = common.table(head, rows) + (text.format(*costs) if costs else "")
    common.publish("benchmarks.md", f"estimates {DEVICE}", text)
