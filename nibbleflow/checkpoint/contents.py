"""Says which of a folder's files are part of its model, from their names."""

import shutil
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from nibbleflow.checkpoint.description import CONFIG, GENERATION_CONFIG, QUANT_CONFIG
from nibbleflow.files.shards import INDEX
from nibbleflow.files.weight_files import select_weights

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATE_FOLDER = "additional_chat_templates"  # of named templates; a model has no other subfolder

# A tokenizer needs one of these.
VOCABULARIES = (TOKENIZER, "vocab.json", "vocab.txt", "tekken.json", "*.model")
VOCABULARY_FILES = (
    *VOCABULARIES,
    "tokenizer.*.json",
    "*.tiktoken",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
TEMPLATE_FILES = (TEMPLATE, PROCESSOR_TEMPLATE, f"{TEMPLATE_FOLDER}/*.jinja")
TOKENIZER_FILES = (*VOCABULARY_FILES, TOKENIZER_CONFIG, *TEMPLATE_FILES)
# The code is never run here, but an engine that is told to trust it must find it.
COMPANION_FILES = (
    *TOKENIZER_FILES,
    GENERATION_CONFIG,
    "*processor_config.json",
    "*.py",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
TRAINING_STATE = (
    *("*.pt", "*.pth", "*.pkl", "*.ckpt", "*.distcp"),
    *("optimizer*", "scheduler*.bin", "sampler*.bin", "training_args.bin"),
    *(
        "trainer_state.json",
        "trainer_log.jsonl",
        "all_results.json",
        "train_results.json",
        "eval_results.json",
    ),
    *("events.out.tfevents*", "*.log", "latest", "zero_to_fp32.py"),
    *("pytorch_model*.bin", "pytorch_model*.bin.index.json"),
)


def list_folder(folder: Path) -> list[str]:
    """List the names in a folder, with those of its named chat templates."""
    templates = (folder / TEMPLATE_FOLDER).glob("*.jinja")
    return [path.name for path in folder.iterdir()] + [f"{TEMPLATE_FOLDER}/{path.name}" for path in templates]


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Select the names that match a pattern. No wildcard matches a hidden file or spans a slash."""
    return sorted(
        name
        for name in names
        if not Path(name).name.startswith(".")
        and any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
    )


def without_training_state(names: Collection[str]) -> list[str]:
    """Leave out what only a trainer reads, and pickled weights, which are never loaded."""
    return sorted(set(names).difference(matching(names, TRAINING_STATE)))


def companion_files(names: Iterable[str]) -> list[str]:
    """Select all but weights and configuration that makes a model folder self-contained."""
    return without_training_state(matching(names, COMPANION_FILES))


def essential_files(folder: Path) -> list[str]:
    """List a folder's weights, configuration and companion files."""
    present = {name for name in list_folder(folder) if (folder / name).is_file()}
    weights = select_weights(folder, present)
    index = [] if weights.index is None else [INDEX]
    return sorted(present & {CONFIG, QUANT_CONFIG, *index, *weights.shards, *companion_files(present)})


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Copy files between two model folders. A name that is a folder is passed over."""
    for name in names:
        if not (source / name).is_dir():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
