"""Fine-tunes BERT on several ranks, then in one process, and compares the two."""

import argparse
import statistics
import sys
import time

import torch
import transformers
from prose import read_text
from tqdm import tqdm

import spectp

ROWS, LENGTH = 4, 128


def masked_batches(name, text, steps):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < 8:
        sys.exit("the text is too short to learn from: give a few sentences at least")
    generator, length = torch.Generator().manual_seed(0), min(LENGTH - 2, len(tokens))
    first, last = (
        torch.full((ROWS, 1), token) for token in (tokenizer.cls_token_id, tokenizer.sep_token_id)
    )
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length + 1, (ROWS, 1), generator=generator)
        ids = torch.cat([first, tokens[starts + torch.arange(length)], last], 1)
        chosen = 1 + torch.rand(ROWS, length, generator=generator).argsort(1)[:, : length // 7]
        hidden = torch.zeros_like(ids, dtype=torch.bool).scatter(1, chosen, True)
        yield {
            "input_ids": ids.masked_fill(hidden, tokenizer.mask_token_id),
            "labels": ids.masked_fill(~hidden, -100),
        }


def train(name, batches, label, compiled):
    """An ordinary training loop. Only `init_module` splits the model."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).train()
    spectp.init_module(model)
    if compiled:
        model.compile(fullgraph=True)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses, seconds = [], []
    for batch in tqdm(batches, label, disable=torch.distributed.get_rank() > 0):
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    stored = sum(spectp.local_tensor(p).nbytes for p in model.parameters())
    return losses, statistics.median(seconds), stored, spectp.ProcessGroup().transport()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="by default, Python's own documentation")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="run both under torch.compile")
    options = parser.parse_args()
    if min(options.ranks, options.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    batches = list(masked_batches(options.model, read_text(options.text), options.steps))

    ranks = spectp.spawn(
        train,
        options.ranks,
        options.model,
        batches,
        f"{options.ranks} ranks",
        options.compile,
        threads=1,
    )
    ((expected, alone, whole, _),) = spectp.spawn(
        train, 1, options.model, batches, "one process", options.compile, threads=1
    )

    losses, together, _, transport = ranks[0]
    print(f"\nstep  {options.ranks} ranks  one process")
    for step, (ours, theirs) in enumerate(zip(losses, expected, strict=True), 1):
        print(f"{step:4}  {ours:7.4f}  {theirs:11.4f}")
    shares = ", ".join(f"{rank[2] / 1e6:.0f} MB" for rank in ranks)
    print(f"\nparameters on each rank: {shares}; in one process: {whole / 1e6:.0f} MB")
    print(f"a step takes {together:.2f} s over {transport}, {alone:.2f} s in one process")
    print(f"speed-up: {alone / together:.2f}x (one thread a process)")


if __name__ == "__main__":
    main()
