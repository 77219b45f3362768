"""Chats and sampled text as calibration."""

import pytest
import torch

from nibbleflow.checkpoint.chat import ChatConfig, read_chat
from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import NibbleflowError
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.sampling import sample_sequences
from tests.quantize.test_streaming import quantize
from tests.support import saves
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.models import reference_model, write_model
from tests.support.questions import write_jsonl

CHAT = [{"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "North."}]


def test_chats_go_through_the_models_own_template(tmp_path):
    import transformers

    saves.byte_level(tmp_path)
    saves.own_file(tmp_path)
    rows = [{"messages": CHAT}, {"messages": CHAT[:1]}, {"text": "Plain."}]
    calibration = load_calibration(write_jsonl(tmp_path / "rows.jsonl", rows))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert calibration.tokenize(load_tokenizer(tmp_path), 512, read_chat(tmp_path)) == [
        tokenizer.apply_chat_template(CHAT, return_dict=False),
        tokenizer.apply_chat_template(CHAT[:1], return_dict=False, add_generation_prompt=True),
        tokenizer("Plain.").input_ids,
    ]
    without_template = calibration.tokenize(load_tokenizer(tmp_path), 512, ChatConfig())
    assert without_template[1] == tokenizer("user: Which way?").input_ids
    with pytest.raises(NibbleflowError, match=r"rows\.jsonl, chat 1: .*no users"):
        calibration.tokenize(load_tokenizer(tmp_path), 512, ChatConfig("{{ raise_exception('no users') }}"))


def test_samples_follow_the_models_own_distribution(tmp_path, device):
    folder = write_model(tmp_path / "model", initializer_range=0.2, max_position_embeddings=64)
    (folder / "generation_config.json").write_text(
        '{"temperature": 0.1, "top_k": 2, "eos_token_id": [1, 2, 3]}'
    )
    openings = [list(range(20)), list(range(50, 70))]
    sampled = torch.tensor(sample_sequences(open_pretrained(folder), openings, 4096, torch.device(device)))
    assert sampled.shape == (64, 64) and sampled[:2, :12].tolist() == [row[:12] for row in openings]
    logprobs = reference_model(folder)(sampled).logits[:, 11:-1].log_softmax(2)
    entropy = -(logprobs.exp() * logprobs).sum(2).mean()
    assert float(-logprobs.gather(2, sampled[:, 12:, None]).mean()) == pytest.approx(float(entropy), rel=0.04)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_can_be_sampled(tmp_path, model_type, device):
    source = open_pretrained(write_architecture(tmp_path / "source", model_type))
    (sequence,) = sample_sequences(source, [[5, 6, 7]], 12, torch.device(device))
    assert sequence[:3] == [5, 6, 7] and len(set(sequence)) > 8


def test_sampled_text_is_recorded_and_gives_the_same_bytes_again(tiny, tmp_path, device):
    calibration = load_calibration(None, 300, sampled_tokens=256)
    first, second = (quantize(tiny(), tmp_path / name, "gptq", calibration, device) for name in "ab")
    plain = quantize(tiny(), tmp_path / "plain", "gptq", load_calibration(None, 300), device)
    assert first.weight_version == second.weight_version != plain.weight_version
    assert [manifest.provenance.calibration["sampled_tokens"] for manifest in (first, plain)] == [256, 0]
