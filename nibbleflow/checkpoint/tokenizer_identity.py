"""Compares tokenizers by what they do, since one tokenizer can be saved in many ways."""

import orjson
import xxhash
from tokenizers import Tokenizer

# An identity is this prefix and a hash for each aspect. Those of 0.3 hashed the file, and have none.
SCHEME = "2:"
ASPECTS = ("it has other tokens", "it splits text into other tokens", "it turns tokens into other text")
PLAIN_TEXTS = (
    "",
    "Hello, world! It's 12345.678 o'clock; we'LL pay $1,000,000.",
    " leading space, and two  three   spaces ",
    "\ttab\r\nline\n\n\n    indented(x)['y'] = a_b/c-d  \n",
    "camelCase UPPER Stra\u00dfe caf\u00e9 cafe\u0301 \ufb01 \uff21\u00a0\u00b2",
    "\u65e5\u672c\u8a9e \u0440\u0443\u0441 \u0639\u0631\u0628\u064a \u0939\u093f\u0902",
    "\U0001f44d\U0001f3fd \x01\u200b",
)
CHARACTERS_SHOWN = 60
TOKENS_SHOWN = 12


def identify(tokenizer: Tokenizer) -> str:
    """Hash the vocabulary, the tokens of some texts, and the texts of those tokens."""
    texts = _probe_texts(tokenizer)
    encodings = _encode(tokenizer, texts)
    aspects = (
        sorted(tokenizer.get_vocab().items()),
        (encodings, _merge_rules(tokenizer)),
        _decode(tokenizer, encodings),
    )
    return SCHEME + "-".join(xxhash.xxh3_64_hexdigest(orjson.dumps(aspect)) for aspect in aspects)


def identity_difference(first: str | None, second: str | None) -> str | None:
    """Say how two identities differ. Return None if they do not, or if they cannot be compared."""
    if first is None or second is None or first == second:
        return None
    if first.startswith(SCHEME) != second.startswith(SCHEME):
        return None
    if not first.startswith(SCHEME):
        return "its file is another"
    hashes = zip(ASPECTS, first.split("-"), second.split("-"), strict=False)
    return next((aspect for aspect, one, other in hashes if one != other), None)


def show_difference(old: Tokenizer, new: Tokenizer) -> str:
    """Give an example of what `new` does otherwise than `old`, whose identities differ."""
    if changed := old.get_vocab().items() ^ new.get_vocab().items():
        token_id = min(token_id for _, token_id in changed)
        was, now = (_quoted(tokenizer.id_to_token(token_id)) for tokenizer in (old, new))
        return f"token {token_id} is {now}, not {was}"
    texts = _probe_texts(old)
    old_encodings = _encode(old, texts)
    for text, old_ids, new_ids in zip(texts, old_encodings, _encode(new, texts), strict=True):
        if old_ids != new_ids:
            start = next((i for i, (a, b) in enumerate(zip(old_ids, new_ids, strict=False)) if a != b), 0)
            shown = slice(start, start + TOKENS_SHOWN)
            return f"{_quoted(text)} has the tokens {new_ids[shown]}, not {old_ids[shown]}"
    for old_text, new_text in zip(_decode(old, old_encodings), _decode(new, old_encodings), strict=True):
        if old_text != new_text:
            return f"the same tokens read {_quoted(new_text)}, not {_quoted(old_text)}"
    return "its merges or scores are others"


def _probe_texts(tokenizer: Tokenizer) -> list[str]:
    """List plain texts, and each added token among spaces and letters, which show how it is matched."""
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    return [*PLAIN_TEXTS, *(f"a {token} b{token}c\n{token}\n" for token in added)]


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def _decode(tokenizer: Tokenizer, encodings: list[list[int]]) -> list[str]:
    return [
        text for skip_special in (False, True) for text in tokenizer.decode_batch(encodings, skip_special)
    ]


def _merge_rules(tokenizer: Tokenizer) -> object:
    """Return what decides how a word is split, which a few texts could not show in full."""
    model = orjson.loads(tokenizer.to_str())["model"]
    return model["vocab"] if model["type"] == "Unigram" else model.get("merges")


def _quoted(text: str | None) -> str:
    return "absent" if text is None else repr(text[:CHARACTERS_SHOWN])
