"""The ways in which libraries, trainers and people save one model and its tokenizer into a folder."""

import copy
import io
import json

import torch
from safetensors.torch import save_file, save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from nibbleflow.quantize.calibration import BUILT_IN
from tests.support.adapters import load, train
from tests.support.models import editing_json

VOCABULARY = 320
TURN_END = "<|turn_end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% generation %}{{ m.content | trim }}{% endgeneration %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
OTHER_TEMPLATE = "{{ tools | tojson }}"


def random_model(seed=0, **config):
    import transformers

    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    defaults = shape | tokens | {"initializer_range": 0.1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**defaults | config)).eval()


# Each of these saves a model, and returns the one that the folder then stands for.


def one_file(model, folder):
    model.save_pretrained(folder)
    return model


def shards(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


def variant(model, folder):
    halved = copy.deepcopy(model).half()
    halved.save_pretrained(folder, variant="fp16")
    model.load_state_dict(halved.state_dict())
    return model


def without_the_head(model, folder):
    model.model.save_pretrained(folder)
    return model


def by_safetensors(model, folder):
    model.config.save_pretrained(folder)
    save_model(model, folder / "model.safetensors")
    return model


def state_dict(model, folder, wrapper=None):
    model.config.save_pretrained(folder)
    saved = model if wrapper is None else wrapper
    tensors = {name: tensor.clone() for name, tensor in saved.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return model


def compiled(model, folder):
    return state_dict(model, folder, torch.compile(model))


def data_parallel(model, folder):
    return state_dict(model, folder, torch.nn.ModuleDict({"module": model}))


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model


def one_file_over_shards(model, folder):
    """transformers deletes the old shards, but may leave their index."""
    shards(random_model(seed=9), folder)
    return one_file(model, folder)


def copied_over_shards(model, folder):
    shards(random_model(seed=9), folder)
    return state_dict(model, folder)


def beside_an_old_file(model, folder):
    shards(model, folder)
    state_dict(random_model(seed=9), folder)
    return model


def by_trainer(model, folder):
    train(model, folder).save_model(folder)
    return model.eval()


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def by_trainer_with_peft(model, folder):
    one_file(model, folder.with_name("base"))
    byte_level(folder.with_name("base"))
    adapted = with_lora(load(folder.with_name("base")))
    train(adapted, folder).save_model(folder)
    return adapted.eval()


def merged_by_peft(model, folder):
    adapted = with_lora(model)
    train(adapted, folder.with_name("run"))
    return one_file(adapted.merge_and_unload().eval(), folder)


def adapter_beside_its_base(model, folder):
    one_file(model, folder)
    adapted = with_lora(load(folder))
    adapted.save_pretrained(folder)
    return adapted


def unmerged_state_dict(model, folder):
    return state_dict(model, folder, with_lora(copy.deepcopy(model)))


# What a refusal must name, where there has to be one.
WEIGHTS = {
    **dict.fromkeys([one_file, shards, variant, without_the_head, by_safetensors, state_dict, compiled]),
    **dict.fromkeys([data_parallel, one_file_over_shards, by_trainer, by_trainer_with_peft, merged_by_peft]),
    pickled: "pickled weights",
    copied_over_shards: "model.safetensors: lies beside model-00001",
    beside_an_old_file: "model.safetensors: lies beside model-00001",
    adapter_beside_its_base: "both full weights and an adapter",
    unmerged_state_dict: "adapter",
}


def byte_level(folder, **config):
    """Save with the tokenizers library alone, beside a short configuration."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([BUILT_IN.read_text()[:3000]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return tokenizer


def saved_again(folder, **changes):
    import transformers

    transformers.AutoTokenizer.from_pretrained(folder, **changes).save_pretrained(folder)


def by_transformers(folder):
    byte_level(folder)
    saved_again(folder, eos_token=TURN_END, pad_token="<pad>")


def tokens_only_in_the_configuration(folder):
    added = {"300": {"content": TURN_END, "special": True}, "301": {"content": "<tool>", "lstrip": True}}
    byte_level(folder, added_tokens_decoder=added, eos_token=TURN_END, model_max_length=float("inf"))


def older_side_files(folder):
    byte_level(folder)
    (folder / "added_tokens.json").write_text(json.dumps({TURN_END: 300}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": TURN_END}}))


def with_a_trainers_padding(folder):
    tokenizer = byte_level(folder, split_special_tokens=True)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))


def vocabulary_and_merges(folder):
    byte_level(folder, tokenizer_class="GPT2Tokenizer", add_prefix_space=True).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def sentencepiece_model(folder):
    import sentencepiece

    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(BUILT_IN.read_text()[:3000].lower().splitlines()),
        model_writer=content,
        model_type="bpe",
        vocab_size=VOCABULARY - 4,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(content.getvalue())
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )


TOKENIZERS = [
    byte_level,
    by_transformers,
    tokens_only_in_the_configuration,
    older_side_files,
    with_a_trainers_padding,
    vocabulary_and_merges,
    sentencepiece_model,
]


def own_file(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")


def in_the_configuration(folder, template=TEMPLATE):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["chat_template"] = template


def in_both_places(folder):
    own_file(folder)
    in_the_configuration(folder, "{{ messages[0].content }}")


def listed_by_name(folder):
    named = {"tool_use": OTHER_TEMPLATE, "default": TEMPLATE}
    in_the_configuration(folder, [{"name": name, "template": text} for name, text in named.items()])


def in_a_subfolder(folder):
    own_file(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(OTHER_TEMPLATE)


TEMPLATES = [own_file, in_the_configuration, in_both_places, listed_by_name, in_a_subfolder]
