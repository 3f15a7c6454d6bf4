"""Fine-tunes SmolLM2 on long texts, each rank holding a part of the sequence and weights.

torchrun --nproc-per-node 2 docs/examples/long_context.py [--tokens 4096] [--text FILE]
"""

import argparse
import sys
import time

import torch
import transformers
from prose import read_text

import spectp

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", help="a text file; by default, Python's own help")
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--zero-stage", type=int, default=3)
options = parser.parse_args()

pg = spectp.ProcessGroup(cp_degree=spectp.ProcessGroup().world_size())
model = spectp.hf.from_pretrained(
    options.model, pg=pg, zero_stage=options.zero_stage, dtype=torch.float32, use_cache=False
).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(read_text(options.text), return_tensors="pt", verbose=False).input_ids
if ids.shape[1] < 2:
    sys.exit("the text is empty")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step, batch in enumerate(ids.split(options.tokens, dim=1)[: options.steps]):
    start, output = time.perf_counter(), model(batch, labels=batch)  # the same on every rank
    loss, own = output.loss, spectp.local_tensor(output.logits).shape[1]
    del output
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if pg.rank() == 0:
        seconds = time.perf_counter() - start
        print(
            f"step {step}: loss {loss:.4f}, {own} of {batch.shape[1]} tokens here, {seconds:.0f} s"
        )
