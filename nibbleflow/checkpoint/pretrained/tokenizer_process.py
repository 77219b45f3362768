"""Reads a folder with AutoTokenizer, and writes its `ModelTokenizer` to a file.

This is a process of its own, in which transformers is kept from importing torch. So it takes a second or two,
and its caller, such as a server's front process, stays small.
"""

import json
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Tokenizer

from nibbleflow.checkpoint.tokenizer_identity import PLAIN_TEXTS, identify
from nibbleflow.checkpoint.tokenizer_record import ModelTokenizer
from nibbleflow.settings import hide_torch

QUESTION = {"role": "user", "content": "Which way is north?"}
REPLY = {"role": "assistant", "content": "That way."}
RENDER_SECONDS = 3


def read_folder(folder: Path) -> ModelTokenizer:
    """Load the folder's tokenizer, running none of its code."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    class_name = type(tokenizer).__name__
    if not tokenizer.is_fast:
        raise ValueError(f"{class_name} is written in Python; save a tokenizer.json")
    backend = tokenizer.backend_tokenizer
    # Training scripts leave these settings in the file, and they would cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    if any(tokenizer(text).input_ids != backend.encode(text).ids for text in PLAIN_TEXTS):
        raise ValueError(f"{class_name} changes the tokens in Python; save a plain tokenizer.json")
    template, flaw = _default_template(tokenizer, folder)
    special_tokens = tokenizer.special_tokens_map
    return ModelTokenizer(
        serialized=backend.to_str(),
        split_special_tokens=backend.encode_special_tokens,
        identity=identify(backend),
        special_tokens={name: token for name, token in special_tokens.items() if isinstance(token, str)},
        eos_token_id=tokenizer.eos_token_id,
        chat_template=template,
        template_flaw=flaw,
        turn_end_ids=_turn_end_ids(tokenizer, template) if template and not flaw else [],
        warnings=_warnings(tokenizer, folder),
    )


def _default_template(tokenizer: Any, folder: Path) -> tuple[str | None, str | None]:
    """Return the template of a chat without tools, and what is wrong with it."""
    template = tokenizer.chat_template
    if template is None and (processors := folder / "chat_template.json").exists():
        template = json.loads(processors.read_bytes()).get("chat_template")
    if isinstance(template, dict):
        if "default" not in template:
            return None, f"none of {', '.join(sorted(template))} is named default"
        template = template["default"]
    if template is None:
        return None, None
    if not isinstance(template, str) or not template.strip():
        return None, "it is empty"
    try:
        prompt = _render(tokenizer, template, [QUESTION])
    except Exception as error:  # a template can fail in any way that its expressions can
        return template, f"it fails on a simple chat ({error})"
    return template, None if QUESTION["content"] in prompt else "it leaves out the user's message"


def _turn_end_ids(tokenizer: Any, template: str) -> list[int]:
    """List the special tokens that the template writes after the model's reply."""
    try:
        chat = _render(tokenizer, template, [QUESTION, REPLY])
    except Exception:  # it then shows nothing of how a reply ends
        return []
    ending = chat.partition(REPLY["content"])[2]
    added = tokenizer.added_tokens_decoder
    token_ids = tokenizer.encode(ending, add_special_tokens=False)
    return [token_id for token_id in token_ids if token_id in added and added[token_id].special]


def _render(tokenizer: Any, template: str, messages: list[dict[str, str]]) -> str:
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(RENDER_SECONDS)
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=messages[-1] is QUESTION, tokenize=False
        )
    finally:
        signal.alarm(0)


def _time_out(*_: object) -> NoReturn:
    raise TimeoutError(f"no result after {RENDER_SECONDS} s")


def _warnings(tokenizer: Any, folder: Path) -> list[str]:
    """Say where another library, or transformers with other settings, would give other tokens."""
    class_name = type(tokenizer).__name__
    warnings = []
    if "auto_map" in tokenizer.init_kwargs:
        warnings.append(
            f"The tokenizer names code of its own, which is never run. {class_name} takes its place."
        )
    if (path := folder / "tokenizer.json").exists():
        stored = Tokenizer.from_file(str(path))
        stored.no_truncation()
        stored.no_padding()
        backend = tokenizer.backend_tokenizer
        for text in PLAIN_TEXTS:
            if stored.encode(text, None, False, False).ids != backend.encode(text, None, False, False).ids:
                warnings.append(
                    f"transformers' {class_name} is used, and splits {text!r} unlike tokenizer.json."
                )
                break
    return warnings


def main(folder: Path, out: Path) -> int:
    """Write the folder's tokenizer to `out`, or else the reason why it has none."""
    hide_torch()
    # It would replace the tokenizer with one of its own, on just those hosts that have it.
    sys.modules["mistral_common"] = None  # type: ignore[assignment]
    try:
        out.write_bytes(read_folder(folder).model_dump_json().encode())
    except Exception as error:  # transformers and tokenizers raise nothing narrower
        out.write_bytes(f"{type(error).__name__}: {error}".encode(errors="replace"))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
