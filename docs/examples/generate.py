"""Chats with a split model.

torchrun --nproc-per-node 2 docs/examples/generate.py "Your question"
"""

import sys

import torch
import transformers

import spectp

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 9 heads and 3 key/value heads, on any rank count

pg = spectp.ProcessGroup()
model = spectp.hf.from_pretrained(NAME, pg=pg, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
question = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

tokens = model.generate(**inputs, max_new_tokens=60)  # on every rank
if pg.rank() == 0:
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
