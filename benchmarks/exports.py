"""Checks that a running server reads an export as nibbleflow does, by comparing log-probabilities."""

import argparse
from pathlib import Path

import httpx
import torch

from benchmarks.report import print_table
from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_model
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.evaluate.task import OTHER_TEXT

PASSAGES = 8
TOKENS = 128


def served_logprobs(url: str, prompts: list[list[int]]) -> torch.Tensor:
    """Ask an OpenAI-compatible server for the log-probability of every prompt token but the first."""
    logprobs = []
    with httpx.Client(base_url=url, timeout=300) as client:
        name = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        for prompt in prompts:
            body = {"model": name, "prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 1}
            reply = client.post("/v1/completions", json=body).raise_for_status().json()
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)]
    return torch.tensor(logprobs)


@torch.no_grad()
def dequantized_logprobs(folder: Path, prompts: list[list[int]]) -> torch.Tensor:
    """Compute the same with transformers in fp32, from the dequantized weights."""
    model = load_model(open_pretrained(folder), torch.device("cpu"), torch.float32)
    logprobs = []
    for prompt in prompts:
        token_ids = torch.tensor(prompt)
        distributions = model(token_ids[None], use_cache=False).logits[0, :-1].log_softmax(dim=1)
        logprobs.append(distributions.gather(1, token_ids[1:, None])[:, 0])
    return torch.cat(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("url", help="of the server")
    parser.add_argument("folders", nargs="+", type=Path, help="the export, and others to compare with")
    arguments = parser.parse_args()
    encode = load_tokenizer(arguments.folders[0]).encode
    prompts = [encode(text).ids[:TOKENS] for text in OTHER_TEXT.read_text().split("\n\n")[:PASSAGES]]
    served = served_logprobs(arguments.url, prompts)
    rows = []
    for folder in arguments.folders:
        difference = (served - dequantized_logprobs(folder, prompts)).abs()
        rows.append((folder.name, f"{difference.mean():.4f}", f"{difference.max():.3f}"))
    print_table(f"Difference in log-probability over {len(served)} tokens", ["Folder", "Mean", "Most"], rows)


if __name__ == "__main__":
    main()
