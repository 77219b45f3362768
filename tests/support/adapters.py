"""What the real PEFT and Trainer write, and what PEFT itself makes of an adapter."""

import torch

from tests.support.models import VOCABULARY

TOKENS = torch.arange(0, VOCABULARY, 7)[None]


def load(folder):
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()


def write_adapter(folder, base, seed=0, **settings):
    """Save a random adapter of a folder or a model, and return PEFT's unmerged model."""
    import peft

    torch.manual_seed(seed)
    model = base if isinstance(base, torch.nn.Module) else load(base)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | settings
    )
    model = peft.get_peft_model(model, config)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model.eval()


def train(model, out, tokenizer=None):
    """Leave checkpoint-5 and checkpoint-10, which sort the other way as text."""
    from transformers import Trainer, TrainingArguments, default_data_collator

    arguments = TrainingArguments(
        out, max_steps=10, save_steps=5, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    trainer = Trainer(model, arguments, default_data_collator, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return trainer


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits
