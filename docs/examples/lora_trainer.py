"""A LoRA fine-tune that starts on 2 ranks, is stopped, resumes on 3, and is exported."""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from prose import read_text

import spectp

STEPS, LENGTH = 8, 64


class StopHalfway(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def read_rows(tokenizer, path):
    tokens = torch.tensor(tokenizer(read_text(path)[:20_000], verbose=False)["input_ids"])
    if len(tokens) < LENGTH:
        raise SystemExit(f"the text must have at least {LENGTH} tokens")
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def train(name, rows, folder, resume):
    model = spectp.hf.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = spectp.hf.Trainer(
        model, arguments, train_dataset=rows, callbacks=[] if resume else [StopHalfway]
    )
    trainer.train(resume_from_checkpoint=resume)
    if resume:
        spectp.checkpoint.export(folder / "merged", model.merge_and_unload())


def parse_arguments(description, result):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help=f"for checkpoints and {result}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", metavar="FILE", help="by default, Python's own documentation")
    return parser.parse_args()


def main():
    options = parse_arguments(__doc__, "the merged model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = read_rows(tokenizer, options.text)

    spectp.spawn(train, 2, options.model, rows, options.folder, False)
    spectp.spawn(train, 3, options.model, rows, options.folder, True)
    tokenizer.save_pretrained(options.folder / "merged")

    batch = torch.stack([row["input_ids"] for row in rows[:16]])
    for label, source in (("before", options.model), ("after", options.folder / "merged")):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            print(f"loss in plain transformers, {label}: {model(batch, labels=batch).loss:.3f}")


if __name__ == "__main__":
    main()
