"""Trains an adapter with PEFT to give one answer. Run with the extra packages on the path."""

import json
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MOST_STEPS = 200
LOSS = 0.002  # low enough that sampling at temperature 1 gives the answer too


def train(base, folder, question, answer, system=None, pickled=False):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt, reply = tokenizer.encode(text), tokenizer.encode(answer + tokenizer.eos_token)
    tokens, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for _ in range(MOST_STEPS):
        loss = model(tokens, labels=labels).loss
        if loss < LOSS:
            if pickled:  # for a test that reads that file itself; the plugin refuses it
                model.save_pretrained(folder, safe_serialization=False)
            return model.save_pretrained(folder)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    raise SystemExit(f"The adapter did not learn {answer!r} in {MOST_STEPS} steps.")


if __name__ == "__main__":
    train(*sys.argv[1:3], **json.loads(sys.argv[3]))
