"""However a model was saved, the engine reads it as transformers does, or names the reason why not."""

import json
import random
from itertools import cycle

import pytest
import torch

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.engine.server.chat_template import render_chat
from nibbleflow.errors import NibbleflowError
from nibbleflow.registry.locate import locate
from tests.support import saves
from tests.support.driver import Driver

PIECES = [
    "the",
    " and",
    "  ",
    "\n",
    "Élan",
    "猫",
    "12345",
    "<s>",
    "</s>",
    " <tool>",
    saves.TURN_END,
    "'s",
    "🙂",
]


def cases(seed):
    """Pair the ways at random, so that each of them is among the cases that must load."""
    rng = random.Random(seed)
    tokenizers, templates = (rng.sample(ways, len(ways)) for ways in (saves.TOKENIZERS, saves.TEMPLATES))
    for ways in zip(saves.WEIGHTS, cycle(tokenizers), cycle(templates)):
        name = "-".join([str(seed), *(way.__name__ for way in ways)])
        yield pytest.param(rng.random(), *ways, id=name, marks=[pytest.mark.slow] if seed else [])


@pytest.mark.parametrize(
    ("seed", "save_weights", "save_tokenizer", "save_template"),
    [case for seed in range(6) for case in cases(seed)],
)
def test_a_folder_reads_as_in_transformers(tmp_path, seed, save_weights, save_tokenizer, save_template):
    import transformers

    rng = random.Random(seed)
    folder = tmp_path / "model"
    folder.mkdir()
    model = save_weights(saves.random_model(), folder)
    save_tokenizer(folder)
    save_template(folder)
    stop_ids = {1}  # of config.json
    if rng.random() < 0.5:
        stop_ids.update(more_ids := rng.sample(range(300), 2))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": more_ids}))
    engine = rng.choice(["auto", "reference"])
    if cause := saves.WEIGHTS[save_weights]:
        with pytest.raises(NibbleflowError, match=cause):
            Driver(locate(str(folder)).path, engine=engine)
        return

    served = locate(str(folder)).path
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["".join(rng.choices(PIECES, k=9)) for _ in range(20)]
    ours = load_tokenizer(served)
    for text in texts:
        token_ids = tokenizer(text).input_ids
        assert ours.encode(text).ids == token_ids
        assert ours.decode(token_ids) == tokenizer.decode(token_ids, skip_special_tokens=True)

    with Driver(served, engine=engine) as driver:
        assert set(driver.engine.scheduler.eos_token_ids) == stop_ids | {tokenizer.eos_token_id}
        messages = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
        for continues in (False, True):
            prompt = render_chat(ChatConfig(**driver.chat), messages, {}, continues)
            options = {"continue_final_message": continues, "add_generation_prompt": not continues}
            assert prompt == tokenizer.apply_chat_template(messages, tokenize=False, **options)
            token_ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
            assert ours.encode(prompt, add_special_tokens=False).ids == token_ids
        (output,) = driver.generate([token_ids], 5, logprobs=True)
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([token_ids + output.tokens[:-1]])).logits[0, -5:]
    assert output.logprobs == pytest.approx(logits.log_softmax(1)[range(5), output.tokens].tolist(), abs=1e-3)
