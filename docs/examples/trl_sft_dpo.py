"""Teaches a chat model to answer sums curtly: SFT, then DPO, each on 2 ranks."""

import argparse
from pathlib import Path

import datasets
import torch
import transformers
import trl

import spectp

SUMS = [(a, b) for a in range(2, 6) for b in range(2, 6)]


def question(a, b):
    return [{"role": "user", "content": f"What is {a} plus {b}?"}]


def answer(text):
    return [{"role": "assistant", "content": text}]


def stage(trainer_class, config_class, source, rows, target, **schedule):
    config = config_class(
        target,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        **schedule,
    )
    model = spectp.hf.from_pretrained(source, dtype=torch.float32)
    rows = datasets.Dataset.from_list(rows)
    trainer = spectp.hf.parallel(trainer_class)(model, args=config, train_dataset=rows)
    trainer.train()
    trainer.save_model()


def train(name, folder):
    shown = [{"prompt": question(a, b), "completion": answer(f"{a + b}.")} for a, b in SUMS]
    stage(trl.SFTTrainer, trl.SFTConfig, name, shown, folder / "sft", learning_rate=1e-4)
    compared = [
        {
            "prompt": question(a, b),
            "chosen": answer(f"{a + b}."),
            "rejected": answer(f"{a + b + 1}."),
        }
        for a, b in SUMS
    ]
    stage(trl.DPOTrainer, trl.DPOConfig, folder / "sft", compared, folder / "dpo", max_steps=4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model after each stage")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    spectp.spawn(train, 2, options.model, options.folder)
    for label, source in (("before", options.model), ("after", options.folder / "dpo")):
        chat = transformers.pipeline("text-generation", str(source))
        (reply,) = chat(question(3, 4), max_new_tokens=20, do_sample=False)
        print(f"in plain transformers, {label}: {reply['generated_text'][-1]['content']!r}")


if __name__ == "__main__":
    main()
