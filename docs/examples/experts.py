"""Fine-tunes a mixture of experts on 2 expert ranks, and exports it.

Small pretrained mixtures are rare. So by default it makes one from a dense model, by copying each
MLP into four experts, which is called upcycling.
"""

import torch
import transformers
from lora_trainer import parse_arguments, read_rows

import spectp

EXPERTS, STEPS = 4, 6


def upcycle(name, folder):
    dense = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = dense.config.to_dict() | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    del settings["model_type"], settings["architectures"]
    torch.manual_seed(0)
    mixture = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))
    mixture.load_state_dict(dense.state_dict(), strict=False)
    with torch.no_grad():
        for old, new in zip(dense.model.layers, mixture.model.layers, strict=True):
            mlp, experts = old.mlp, new.mlp.experts
            experts.gate_up_proj.copy_(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
            experts.down_proj.copy_(mlp.down_proj.weight)
    mixture.save_pretrained(folder)
    return folder


def train(source, rows, folder):
    pg = spectp.ProcessGroup(ep_degree=2)
    model = spectp.hf.from_pretrained(source, pg=pg, zero_stage=3, dtype=torch.float32)
    held = sum(spectp.local_tensor(parameter).numel() for parameter in model.parameters())
    print(f"rank {pg.rank()} holds {held / model.num_parameters():.0%} of the weights")
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=STEPS,
        save_strategy="no",
        logging_steps=1,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = spectp.hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model(folder / "tuned")


def main():
    options = parse_arguments(__doc__, "the tuned model")
    rows = read_rows(transformers.AutoTokenizer.from_pretrained(options.model), options.text)
    source = options.model
    if transformers.AutoConfig.from_pretrained(source).model_type == "llama":
        source = upcycle(source, options.folder / "upcycled")

    spectp.spawn(train, 2, source, rows, options.folder)

    batch = torch.stack([row["input_ids"] for row in rows[:16]])
    for label, name in (("before", source), ("after", options.folder / "tuned")):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            print(f"loss in plain transformers, {label}: {model(batch, labels=batch).loss:.3f}")


if __name__ == "__main__":
    main()
