"""Teaches SmolLM2 arithmetic by GRPO. An engine samples in NVFP4, and gets new weights at every step.

It writes a log of each step, the last checkpoint and held-out questions, and then releases that checkpoint.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibbleflow import EngineClient, fake_quantize

NUM_HELD_OUT = 2000
MAX_NEW_TOKENS = 20
GROUP_SIZE = 8  # replies to each question
MAX_IMPORTANCE = 2.0  # caps the correction for a gap between the engine's and the trainer's probabilities
# The matrices of a layer that the engine rounds. Those on one line are fused, and share a scale.
FUSED = [
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
]


def make_problems():
    """Return chats that ask for a sum, each with its answer, in a fixed random order."""
    problems = [
        ([{"role": "user", "content": f"What is {a} + {b}? Give only the number."}], a + b)
        for a in range(300)
        for b in range(300)
    ]
    random.Random(0).shuffle(problems)
    return problems


def reward_of(reply, answer):
    """Give 1 for a reply that ended, and whose last number is right."""
    numbers = re.findall(r"\d+", reply["text"])
    return float(numbers[-1:] == [str(answer)] and reply["meta_info"]["finish_reason"]["type"] == "stop")


def as_served(weights, num_layers):
    """Round the weights as the engine does. Gradients pass through the rounding."""
    served = dict(weights)
    for layer in range(num_layers):
        for modules in FUSED:
            names = [f"model.layers.{layer}.{module}.weight" for module in modules]
            rounded = fake_quantize(*(weights[name] for name in names))
            served.update(zip(names, rounded if len(names) > 1 else [rounded], strict=True))
    return served


def reply_logprobs(model, weights, prompts, replies):
    """Return the trainer's log-probability of every sampled token, one reply after another."""
    rows = [
        torch.tensor(prompt + reply["output_ids"]) for prompt, reply in zip(prompts, replies, strict=True)
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    is_sampled = torch.zeros_like(tokens, dtype=torch.bool)
    for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
        is_sampled[index, len(prompt) : len(row)] = True
    logits = torch.func.functional_call(model, weights, tokens[:, :-1], {"use_cache": False}).logits
    sampled_logits = logits[is_sampled[:, 1:]].float()
    return -torch.nn.functional.cross_entropy(sampled_logits, tokens[is_sampled], reduction="none")


def train(engine, model, tokenizer, problems, arguments):
    """Take the steps, and yield a row of the log for each."""
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0)
    sampling = {"temperature": 1.0, "max_new_tokens": MAX_NEW_TOKENS}
    for step in range(arguments.steps):
        # Small steps would be lost in bf16, so the optimizer keeps float32 and the model computes in bf16.
        weights = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
        pushed = engine.push(weights, f"step-{step}")

        batch = [
            problem for problem in random.sample(problems, arguments.questions) for _ in range(GROUP_SIZE)
        ]
        chats = [chat for chat, _ in batch]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        replies = engine.generate(prompts, sampling, return_logprob=True)
        rewards = torch.tensor(
            [reward_of(reply, answer) for reply, (_, answer) in zip(replies, batch, strict=True)]
        )
        groups = rewards.view(-1, GROUP_SIZE)
        advantages = (groups - groups.mean(dim=1, keepdim=True)) / (groups.std(dim=1, keepdim=True) + 1e-6)

        if arguments.fake_quantize:
            weights = as_served(weights, model.config.num_hidden_layers)
        logprobs = reply_logprobs(model, weights, prompts, replies)
        sampled = [[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] for reply in replies]
        gaps = logprobs.detach() - logprobs.new_tensor([logprob for row in sampled for logprob in row])
        by_token = advantages.flatten().repeat_interleave(torch.tensor([len(row) for row in sampled]))
        loss = -(gaps.exp().clamp(max=MAX_IMPORTANCE) * by_token.to(model.device) * logprobs).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield (
            step,
            round(float(rewards.mean()), 4),
            round(float(gaps.abs().mean()), 5),
            round(pushed.seconds, 3),
        )


def main():
    """Start the engine, train, save and release."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the log, the checkpoint and the questions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--questions", type=int, default=16, help="in each step")
    parser.add_argument("--learning-rate", type=float, default=5e-6)
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--fake-quantize", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--release", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    out = arguments.out
    out.mkdir(parents=True)
    random.seed(0)
    problems = make_problems()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    nibbleflow = [sys.executable, "-m", "nibbleflow"]
    serve = ["serve", "--model-path", arguments.model, "--quantization", "nvfp4_online"]
    # A small KV cache leaves the rest of the card to the trainer.
    limits = ["--max-total-tokens", "32768", "--max-running-requests", "256", "--random-seed", "0"]
    server = subprocess.Popen([*nibbleflow, *serve, *limits, "--port", str(arguments.port)])
    try:
        with EngineClient(f"http://127.0.0.1:{arguments.port}") as engine, (out / "log.csv").open("w") as log:
            while not engine.is_healthy():
                if server.poll() is not None:
                    sys.exit("The engine did not start.")
                time.sleep(1)
            print("step,reward,logprob_gap,push_seconds", file=log)
            for row in train(engine, model, tokenizer, problems[NUM_HELD_OUT:], arguments):
                print("step {}: reward {}, log-probability gap {}, push {} s".format(*row), flush=True)
                print(*row, sep=",", file=log, flush=True)
    finally:
        server.terminate()
        server.wait()

    model.bfloat16().cpu().save_pretrained(out / "checkpoint")
    tokenizer.save_pretrained(out / "checkpoint")
    torch.cuda.empty_cache()
    rows = [{"messages": chat, "answer": answer} for chat, answer in problems[:NUM_HELD_OUT]]
    (out / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if arguments.release:
        release = [
            "release",
            out / "checkpoint",
            "--name",
            "arithmetic",
            "--dataset",
            out / "questions.jsonl",
        ]
        sys.exit(subprocess.call([*nibbleflow, *release, "--max-new-tokens", str(MAX_NEW_TOKENS)]))


if __name__ == "__main__":
    main()
