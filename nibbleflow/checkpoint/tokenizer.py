"""Loads a model's tokenizer as transformers reads it from the whole folder, and caches it by content."""

import codecs
import json
import subprocess
import sys
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash
from pydantic import ValidationError
from tokenizers import Tokenizer

from nibbleflow.checkpoint.contents import TOKENIZER, TOKENIZER_FILES, VOCABULARIES, list_folder, matching
from nibbleflow.checkpoint.description import CONFIG, ModelSummary
from nibbleflow.checkpoint.tokenizer_record import ModelTokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.atomic import write_to_cache
from nibbleflow.files.small import parse_json, read_json, read_small_file
from nibbleflow.settings import cache_folder, child_environment

READER = "nibbleflow.checkpoint.pretrained.tokenizer_process"
READER_SOURCES = ("pretrained/tokenizer_process.py", "tokenizer_identity.py", "tokenizer_record.py")
READ_SECONDS = 300
# AutoTokenizer chooses its class by these. The rest of config.json would only split the cache.
CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
TEXT_SUFFIXES = (".json", ".jinja", ".txt")
CAUSE_CHARACTERS = 400
Files = tuple[tuple[str, bytes], ...]


def read_tokenizer(folder: Path) -> ModelTokenizer:
    """Read a folder's tokenizer, special tokens and chat template. No code from the folder runs."""
    files = tokenizer_files(folder)
    try:
        return _resolve(files)
    except CheckpointError as error:
        raise CheckpointError(folder, error.faults) from None


def load_tokenizer(folder: Path) -> Tokenizer:
    """Load a folder's tokenizer. It is shared between callers, so it must not be changed."""
    return read_tokenizer(folder).backend


def tokenizer_identity(folder: Path) -> str:
    """Hash what a folder's tokenizer does, however it was saved."""
    return read_tokenizer(folder).identity


def stop_token_ids(summary: ModelSummary, tokenizer: ModelTokenizer) -> tuple[int, ...]:
    """List the tokens that end a reply: the configuration's and, as in SGLang and vLLM, the tokenizer's."""
    token_ids = set(summary.stop_token_ids)
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id < summary.vocab_size:
        token_ids.add(tokenizer.eos_token_id)
    return tuple(sorted(token_ids))


def vocabulary_faults(names: Collection[str]) -> list[Fault]:
    """Name the lack of a vocabulary among these files. transformers would make up an empty one."""
    return [] if matching(names, VOCABULARIES) else [Fault(TOKENIZER, "missing")]


def embedding_faults(tokenizer: ModelTokenizer, num_embeddings: int) -> Iterator[Fault]:
    """Name a token that has no embedding. A special one that no prompt needs may lack it."""
    backend = tokenizer.backend
    added = backend.get_added_tokens_decoder()
    always_added = backend.encode("").ids
    beyond = sorted((index, token) for token, index in backend.get_vocab().items() if index >= num_embeddings)
    for token_id, token in beyond:
        is_special = token_id in added and added[token_id].special
        if not is_special or token_id in always_added or token in (tokenizer.chat_template or ""):
            problem = f"has token id {token_id} for {token!r}, but the model has {num_embeddings} embeddings"
            yield Fault(TOKENIZER, problem)
            return


def tokenizer_files(folder: Path) -> Files:
    """Read all that decides the tokenizer, so that a writer cannot change it between hashing and loading."""
    names = matching(list_folder(folder), TOKENIZER_FILES)
    if faults := vocabulary_faults(names):
        raise CheckpointError(folder, faults)
    config = read_json(folder, CONFIG) or {}
    files = {CONFIG: json.dumps({key: config[key] for key in CONFIG_KEYS if key in config}).encode()}
    for name in names:
        content = read_small_file(folder, name) or b""
        files[name] = content.removeprefix(codecs.BOM_UTF8) if name.endswith(TEXT_SUFFIXES) else content
    return tuple(files.items())


@lru_cache(maxsize=2)
def _resolve(files: Files) -> ModelTokenizer:
    digest = xxhash.xxh3_128(_reader_version())
    for name, content in files:
        digest.update(f"\0{name}\0{len(content)}\0".encode(errors="surrogateescape"))
        digest.update(content)
    entry = cache_folder() / "tokenizers" / f"{digest.hexdigest()}.json"
    try:
        tokenizer = ModelTokenizer.model_validate_json(entry.read_bytes())
    except (OSError, ValidationError):
        record = _run_reader(files)
        write_to_cache(entry, record)
        tokenizer = ModelTokenizer.model_validate_json(record)
    return tokenizer


@cache
def _reader_version() -> bytes:
    """Return all that a cached reading depends on, besides the files."""
    sources = [(Path(__file__).parent / name).read_bytes() for name in READER_SOURCES]
    versions = [metadata.version(name).encode() for name in ("transformers", "tokenizers")]
    return b"\0".join(sources + versions)


def _run_reader(files: Files) -> bytes:
    """Have transformers read a copy of the files, and return the JSON of their `ModelTokenizer`."""
    subject = next(iter(matching(dict(files), [TOKENIZER]) or matching(dict(files), VOCABULARIES)))
    with TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        out = Path(temporary, "out")
        for name, content in files:
            if name.endswith(".json"):  # transformers would not say which file is damaged
                parse_json(folder, name, content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        command = [sys.executable, "-P", "-m", READER, str(folder), str(out)]
        environment = child_environment() | {"HF_HUB_OFFLINE": "1"}
        try:
            reader = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=READ_SECONDS
            )
        except subprocess.TimeoutExpired:
            cause = f"no result after {READ_SECONDS} s"
        else:
            if reader.returncode == 0:
                return out.read_bytes()
            output = out.read_bytes() if out.exists() else reader.stderr[-CAUSE_CHARACTERS:]
            cause = output.decode(errors="replace") or f"exit status {reader.returncode}"
    if "trust_remote_code" in cause:
        cause = f"it needs code from the folder, which never runs; if {TOKENIZER} suffices, remove auto_map"
    cause = " ".join(cause.replace(str(folder), "the folder").split())[:CAUSE_CHARACTERS]
    raise CheckpointError(folder, [Fault(subject, f"transformers cannot load the tokenizer ({cause})")])
