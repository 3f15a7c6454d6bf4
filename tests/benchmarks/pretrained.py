"""Pretrained models on 2 and 3 ranks must give the tokens, classes or losses of one process."""

import pydoc_data.topics

import common
import torch
import transformers

import spectp

MODELS = (
    "openai-community/gpt2",
    common.SMOL,
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
)


def answer(name, model):
    torch.manual_seed(0)
    with torch.no_grad():
        if model.main_input_name == "pixel_values":
            return model(torch.randn(2, 3, 224, 224)).logits.topk(5).indices.tolist()
        if model.main_input_name == "input_features":
            return model.generate(torch.randn(1, 80, 3000) / 3, max_new_tokens=12).tolist()
        prompt = transformers.AutoTokenizer.from_pretrained(name)(
            "translate English to German: The house is", return_tensors="pt"
        )
        return model.generate(**prompt, max_new_tokens=24, do_sample=False).tolist()


def compare(name):
    model = spectp.hf.from_pretrained(name, dtype=torch.float32)
    share = sum(spectp.local_tensor(p).numel() for p in model.parameters()) / model.num_parameters()
    found = answer(name, model)
    if torch.distributed.get_rank() == 0:
        assert found == answer(name, type(model).from_pretrained(name, dtype=torch.float32)), name
    return share


def fine_tune(is_split):
    """The losses of three steps, and the bytes of weights, gradients and state that are held."""
    model = transformers.AutoModelForCausalLM.from_pretrained(common.SMOL, dtype=torch.float32)
    if is_split:
        spectp.init_module(model, pg=spectp.ProcessGroup(cp_degree=2), zero_stage=3)
    text = " ".join(pydoc_data.topics.topics.values())[:4000]
    ids = transformers.AutoTokenizer.from_pretrained(common.SMOL)(
        text, return_tensors="pt"
    ).input_ids
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4), []
    for batch in ids.split(128, dim=1)[:3]:
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    held = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    return losses, sum(spectp.local_tensor(t).untyped_storage().nbytes() for t in held)


def compare_fine_tuning():
    ((expected, whole),) = common.on_ranks(fine_tune, False, ranks=1)
    for losses, held in common.on_ranks(fine_tune, True, ranks=2):
        print(f"losses {losses} for {expected}, with {held / whole:.1%} of the state")
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        assert held < 0.505 * whole


if __name__ == "__main__":
    assert transformers.GenerationMixin  # imported before the forks
    compare_fine_tuning()
    rows = [
        (name, *(f"same; {max(common.on_ranks(compare, name, ranks=n)):.0%}" for n in (2, 3)))
        for name in MODELS
    ]
    common.publish(
        "models.md",
        "pretrained",
        common.table(("model", "2 ranks; fullest", "3 ranks; fullest"), rows),
    )
