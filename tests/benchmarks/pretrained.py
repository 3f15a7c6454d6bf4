"""Pretrained models on 2 and 3 ranks must give the tokens or classes of one process."""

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


if __name__ == "__main__":
    assert transformers.GenerationMixin  # imported before the forks
    rows = [
        (name, *(f"same; {max(common.on_ranks(compare, name, ranks=n)):.0%}" for n in (2, 3)))
        for name in MODELS
    ]
    common.publish(
        "models.md",
        "pretrained",
        common.table(("model", "2 ranks; fullest", "3 ranks; fullest"), rows),
    )
