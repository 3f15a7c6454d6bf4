"""Context parallelism: a step's time against peers, and a rank's peak memory.

python tests/benchmarks/long_context.py [speed | memory | loss]
"""

import sys

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from peaks import peak_of

import spectp

TOKENS, WORDS, WIDTH = 4096, 128_000, 512


def llama(layers=4, width=384, **options):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 8192}
    sizes |= {"max_position_embeddings": 2**15, "use_cache": False}
    return common.llama(layers, width, **sizes | options).train()


def split(model):
    spectp.init_module(model, pg=spectp.ProcessGroup(cp_degree=dist.get_world_size()))
    return model


def stepping(model, **inputs):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def by_hand(ids):
    """Ulysses as one writes it: attention patched, and positions and labels cut by hand."""
    from torch.distributed.nn.functional import all_to_all_single

    def traded(x, cut, joined):
        sent = torch.stack(x.chunk(2, cut))
        return torch.cat(all_to_all_single(torch.empty_like(sent), sent).unbind(), joined)

    def attention(module, query, key, value, *_, scaling=None, **__):
        q, k, v = (traded(x, 1, 2) for x in (query, key, value))
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scaling, enable_gqa=True
        )
        return traded(out, 2, 1).transpose(1, 2), None

    def average(parameter):
        dist.all_reduce(parameter.grad)

    transformers.AttentionInterface.register("ulysses", attention)
    model = llama(attn_implementation="ulysses")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    whole = ids, torch.arange(TOKENS)[None], F.pad(ids[:, 1:], (0, 1), value=-100)
    own, positions, labels = (x.chunk(2, 1)[dist.get_rank()].contiguous() for x in whole)
    inputs = {"position_ids": positions, "shift_labels": labels, "num_items_in_batch": TOKENS - 1}
    step = stepping(model, input_ids=own, labels=own, **inputs)
    return lambda: sum(spectp.ProcessGroup().everyone.exchange_json("losses", step()))


def race():
    ids = common.token_batch(1, TOKENS, high=8192)
    systems = {
        "one process": common.one_process(stepping(llama(), input_ids=ids, labels=ids)),
        "Ulysses by hand": by_hand(ids),
        "spectp": stepping(split(llama()), input_ids=ids, labels=ids),
    }
    losses, seconds = common.take_turns(systems, 5, warm_up=1)
    if dist.get_rank() == 0:
        torch.testing.assert_close(
            [*losses.values()][1:], [losses["one process"]] * 2, rtol=1e-4, atol=0
        )
    return seconds


def speed():
    seconds = common.on_ranks(race)[0]
    rows = [
        [
            name,
            round(1e3 * sorted(times)[2]),
            "{:.2f} ({:.2f} to {:.2f})".format(*common.speed_up(seconds, name, "one process")),
        ]
        for name, times in seconds.items()
    ]
    common.publish(
        "benchmarks.md", "context speed", common.table(["system", "ms", "x one process"], rows)
    )


def activations(tokens, options):
    options, ids = dict(options), common.token_batch(1, tokens, high=8192)
    mask = torch.arange(tokens)[None] < tokens - options.pop("padding", 0)
    model = split(llama(**options))
    model(ids[:, :8], labels=ids[:, :8]).loss.backward()  # the gradients are no activations
    return peak_of(lambda: model(ids, attention_mask=mask, labels=ids).loss.backward())


def memory():
    cases = {
        "causal": {},
        "padded": {"padding": 100},
        "one key head for 3": {"num_attention_heads": 3, "num_key_value_heads": 1},
        "eager attention": {"attn_implementation": "eager", "layers": 2},
    }
    rows = []
    for name, options in cases.items():
        whole, *parts = (
            max(common.on_ranks(activations, TOKENS, options, ranks=n)) for n in (1, 2, 4)
        )
        rows.append([name, f"{whole / 1e6:.0f} MB", *(f"{part / whole:.0%}" for part in parts)])
        if not options:
            longer = max(common.on_ranks(activations, 3 * TOKENS, options, ranks=4))
            rows.append(["the same, 3 x as long", "", "", f"{longer / whole:.0%} of the row above"])
    head = ["peak activations", "one process", "2 ranks", "4 ranks"]
    common.publish("benchmarks.md", "context memory", common.table(head, rows))


def losses(axis):
    """The seconds of the unfused and the fused loss in each round, and their peaks."""
    torch.manual_seed(0)
    pg, target = spectp.ProcessGroup(**{f"{axis}_degree": 2}), torch.randint(WORDS, (TOKENS,))
    tensors = [torch.randn(TOKENS, WIDTH), torch.randn(WORDS, WIDTH) / 30]
    spec = spectp.TensorSpec(pg, spectp.ShardSpec([0], [2], axes=[axis]))
    tensors[axis == "tp"] = spectp.SpecTensor(tensors[axis == "tp"], spec)
    x, weight = (tensor.requires_grad_() for tensor in tensors)

    def step(loss):
        torch.autograd.grad(loss, (x, weight))
        return loss.item()

    systems = {
        "unfused": lambda: step(F.cross_entropy(F.linear(x, weight), target)),
        "fused": lambda: step(F.linear_cross_entropy(x, weight, target)),
    }
    found, seconds = common.take_turns(systems, 3, warm_up=1)
    torch.testing.assert_close(*found.values(), rtol=1e-5, atol=0)
    return seconds, list(map(peak_of, systems.values())), spectp.local_tensor(weight).nbytes


def loss():
    rows, logits = [], 4 * TOKENS * WORDS
    for axis, name in (("tp", "2 tensor ranks"), ("cp", "2 context ranks")):
        (seconds, peaks, gradient), other = common.on_ranks(losses, axis)
        unfused, fused = (max(pair) - gradient for pair in zip(peaks, other[1], strict=True))
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*common.speed_up(seconds, "unfused", "fused"))
        shares = (f"{one / logits:.0%}" for one in (gradient, unfused, fused))
        rows.append([name, *shares, f"{sorted(seconds['unfused'])[1]:.1f} s", ratio])
    head = ["", "the weight's gradient", "beyond it, unfused", "fused"]
    head += ["time, unfused", "fused / unfused"]
    common.publish("benchmarks.md", "fused loss", common.table(head, rows))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "memory", "loss"):
        globals()[part]()
