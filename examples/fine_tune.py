"""Makes what the tutorial releases: a LoRA adapter that routes support tickets, and a CSV to judge it on.

The tickets are put together from model-written sentences. It needs PEFT, which `make install` installs.
"""

import csv
import itertools
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_QUESTIONS = 300
NUM_STEPS = 60
BATCH_SIZE = 8
IGNORED = -100  # the label of a token that is not learnt
OPENINGS = ["", "Hello. ", "Urgent! ", "Sorry to bother you. ", "Good morning. "]
PRODUCTS = [
    "lamp",
    "kettle",
    "router",
    "printer",
    "camera",
    "heater",
    "blender",
    "speaker",
    "monitor",
    "drill",
]
COMPLAINTS = {
    "billing": [
        "I was charged twice for my {}.",
        "The invoice for the {} is wrong.",
        "Can I pay for the {} monthly?",
    ],
    "shipping": [
        "My {} has not arrived.",
        "Where is the parcel with my {}?",
        "Send the {} to another address.",
    ],
    "repairs": ["My {} will not switch on.", "The {} makes a strange noise.", "Smoke came out of the {}."],
    "returns": [
        "I do not want the {} any more.",
        "Can I swap the {} for another?",
        "Please take the {} back.",
    ],
}


def make_tickets() -> list[tuple[str, str]]:
    """Return every ticket with its team, in a fixed random order."""
    tickets = [
        (opening + complaint.format(product), team)
        for team, complaints in COMPLAINTS.items()
        for opening, complaint, product in itertools.product(OPENINGS, complaints, PRODUCTS)
    ]
    random.Random(0).shuffle(tickets)
    return tickets


def train(tickets: list[tuple[str, str]], out: Path) -> None:
    """Teach an adapter to reply to a ticket with the name of its team, and save it."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL, padding_side="right")
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(NUM_STEPS):
        examples = random.Random(step).sample(tickets, BATCH_SIZE)
        chats = [[{"role": "user", "content": question}] for question, _ in examples]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        texts = [
            prompt + team + tokenizer.eos_token for prompt, (_, team) in zip(prompts, examples, strict=True)
        ]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        for row, prompt in zip(labels, prompts, strict=True):
            row[: len(tokenizer.encode(prompt))] = IGNORED
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            print(f"Step {step + 1} of {NUM_STEPS}: loss {loss.item():.3f}")
    model.save_pretrained(out)


if __name__ == "__main__":
    all_tickets = make_tickets()
    with Path("tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *all_tickets[:NUM_QUESTIONS]])
    train(all_tickets[NUM_QUESTIONS:], Path("ticket-lora"))
    print("Wrote tickets.csv and ticket-lora/")
