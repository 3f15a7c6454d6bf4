"""QLoRA: starts on 2 tensor ranks, is stopped, resumes under ZeRO-3, and saves an adapter."""

import peft
import torch
import transformers
from lora_trainer import StopHalfway, parse_arguments, read_rows

import spectp

STEPS, BATCH = 8, 4


def four_bits():
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return {"quantization_config": config, "dtype": torch.float32}


def train(name, rows, folder, resume):
    pg = spectp.ProcessGroup(tp_degree=1 if resume else 2)
    model = spectp.hf.from_pretrained(name, pg=pg, **four_bits())
    torch.manual_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters)
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        per_device_train_batch_size=BATCH // pg.dp_world_size(),
        learning_rate=1e-3,
        use_cpu=not torch.cuda.is_available(),
    )
    options = {"zero_stage": 3} if resume else {"callbacks": [StopHalfway]}
    trainer = spectp.hf.Trainer(model, arguments, train_dataset=rows, **options)
    trainer.train(resume_from_checkpoint=resume)
    if resume:
        trainer.save_model(folder / "adapter")


def main():
    options = parse_arguments(__doc__, "the adapter")
    rows = read_rows(transformers.AutoTokenizer.from_pretrained(options.model), options.text)
    for resume in (False, True):
        spectp.spawn(train, 2, options.model, rows, options.folder, resume)

    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, **four_bits())
    batch = torch.stack([row["input_ids"] for row in rows[:16]]).to(base.device)
    with torch.no_grad():
        print(f"loss in plain peft, before: {base(batch, labels=batch).loss:.3f}")
        tuned = peft.PeftModel.from_pretrained(base, options.folder / "adapter")
        print(f"loss in plain peft, after: {tuned(batch, labels=batch).loss:.3f}")


if __name__ == "__main__":
    main()
