"""Tiny models with a layer for multi-token prediction, which transformers builds, runs and trains."""

import pytest
import torch

from tests.support.models import copy_of, editing_json, editing_tensors, reference_model

TOKENS = 256
SUCCESSOR = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))


def new_mtp(model):
    """Return transformers' MTP model for `model`, with random weights that are far from neutral."""
    layers = pytest.importorskip("transformers.modeling_layers")
    if not hasattr(getattr(layers, "MtpModel", None), "forward_layer"):
        pytest.skip("this transformers cannot run an MTP layer step by step")
    torch.manual_seed(0)
    mtp = layers.MtpModel(model, 1).eval()
    for name, parameter in mtp.layers.named_parameters():
        parameter.data.normal_(*((1, 0.3) if "norm" in name else (0, 0.08)))
    return mtp


def mtp_hidden_states(mtp, hidden_states, next_ids):
    positions = torch.arange(next_ids.shape[1])[None]
    return mtp.forward_layer(0, hidden_states, positions, None, input_ids=next_ids)


@torch.no_grad()
def reference_drafts(model, mtp, tokens, count):
    """Draft greedily, running the whole sequence again for each token."""
    hidden_states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    next_ids = list(tokens[1:])
    for _ in range(count):
        output = mtp_hidden_states(mtp, hidden_states, torch.tensor([next_ids]))[:, -1:]
        next_ids.append(int(model.lm_head(output).argmax()))
        hidden_states = torch.cat([hidden_states, output], dim=1)
    return next_ids[len(tokens) - 1 :]


def chain(start, length):
    """Return the text that `train` teaches, in which each token has one successor."""
    tokens = [start]
    while len(tokens) < length:
        tokens.append(int(SUCCESSOR[tokens[-1]]))
    return tokens


def train(model, mtp, steps=60):
    parameters = list(dict.fromkeys([*model.parameters(), *mtp.parameters()]))
    optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in parameters], 5e-3)
    with torch.enable_grad():
        for _ in range(steps):
            tokens = torch.tensor([chain(start, 18) for start in torch.randint(TOKENS, (16,)).tolist()])
            hidden_states = model.model(tokens[:, :-2]).last_hidden_state
            outputs = torch.cat([hidden_states, mtp_hidden_states(mtp, hidden_states, tokens[:, 1:-1])])
            targets = torch.cat([tokens[:, 1:-1], tokens[:, 2:]])
            torch.nn.functional.cross_entropy(model.lm_head(outputs).mT, targets).backward()
            optimizer.step()
            optimizer.zero_grad()


def write_with_mtp(source, folder, is_trained=False):
    """Copy a model and add an MTP layer under DeepSeek's names. Return transformers' two models."""
    model = reference_model(source)
    model.config.num_mtp_layers = 1
    mtp = new_mtp(model)
    copy_of(source, folder)
    if is_trained:
        train(model, mtp)
        model.save_pretrained(folder)
    root = f"model.layers.{model.config.num_hidden_layers}."
    with editing_tensors(folder) as tensors:
        for name, tensor in mtp.layers[0].state_dict().items():
            name = root + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            experts, _, stack = name.rpartition(".")
            if stack not in ("gate_up_proj", "down_proj"):
                tensors[name] = tensor
                continue
            parts = ("gate", "up") if stack == "gate_up_proj" else ("down",)
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{experts}.{expert}.{part}_proj.weight"] = rows.clone()
        tensors[f"{root}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    with editing_json(folder / "config.json") as config:
        config.pop("num_mtp_layers", None)
        config["num_nextn_predict_layers"] = 1
    return model, mtp
