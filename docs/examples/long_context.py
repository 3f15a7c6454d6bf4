"""Fine-tunes SmolLM2 on long texts, each rank holding a part of the sequence and weights.

torchrun --nproc-per-node 2 docs/examples/long_context.py [--tokens 4096] [--text FILE]

With --cap GB it makes each sequence a fifth longer than the last, until a rank's memory has passed
that. Compare it with --nproc-per-node 1. The fused loss needs torch 2.13.
"""

import argparse
import resource
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from prose import read_text

import spectp

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", help="a text file; by default, Python's own help")
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--zero-stage", type=int, default=3)
parser.add_argument("--cap", type=float, help="GB a rank; the search begins at 512 tokens")
options = parser.parse_args()

pg = spectp.ProcessGroup(cp_degree=spectp.ProcessGroup().world_size())
model = spectp.hf.from_pretrained(
    options.model, pg=pg, zero_stage=options.zero_stage, dtype=torch.float32, use_cache=False
).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(read_text(options.text), return_tensors="pt", verbose=False).input_ids
if ids.shape[1] < 2:
    sys.exit("the text is empty")
ids, optimizer = ids.to(model.device), torch.optim.AdamW(model.parameters(), lr=1e-5)
say = print if pg.rank() == 0 else lambda *_: None


def peak_gigabytes():
    """The most that any rank has held so far."""
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.tensor(torch.cuda.max_memory_allocated() if ids.is_cuda else resident).to(ids)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item() / 1e9


def step(batch):
    """Every rank gets the same batch. No rank ever holds all of its logits."""
    start, hidden = time.perf_counter(), model.base_model(batch).last_hidden_state
    targets, chunks = F.pad(batch[0, 1:], (0, 1), value=-100), torch.nn.LinearCrossEntropyOptions()
    head = model.get_output_embeddings()
    loss = F.linear_cross_entropy(hidden[0], head.weight, targets, options=chunks)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    own, peak = spectp.local_tensor(hidden).shape[1], peak_gigabytes()
    seconds = time.perf_counter() - start
    say(f"loss {loss:.4f}, {own} of {batch.shape[1]} tokens here, {peak:.2f} GB, {seconds:.0f} s")
    return peak


if options.cap is None:
    for batch in ids.split(options.tokens, dim=1)[: options.steps]:
        step(batch)
else:
    step(ids[:, :64])  # the optimizer makes its state
    longest, tokens = 0, 512
    while tokens <= ids.shape[1] and step(ids[:, :tokens]) <= options.cap:
        longest, tokens = tokens, tokens * 6 // 5
    say(f"the longest sequence that fitted in {options.cap} GB a rank had {longest} tokens")
