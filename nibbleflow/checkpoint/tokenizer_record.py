"""What is kept of a tokenizer once transformers has read it, so that its users need no transformers."""

from functools import cached_property

from pydantic import BaseModel
from tokenizers import Tokenizer


class ModelTokenizer(BaseModel, frozen=True):
    """A model's tokenizer, special tokens and chat template, as AutoTokenizer reads them."""

    serialized: str  # the backend, with all that the folder's other files add to it
    split_special_tokens: bool  # which the serialized form leaves out
    identity: str  # equal for tokenizers that behave alike
    special_tokens: dict[str, str]  # by their names in a chat template, such as eos_token
    eos_token_id: int | None
    chat_template: str | None
    template_flaw: str | None  # why the template could not render a simple chat
    turn_end_ids: list[int]  # the special tokens that the template writes after a reply
    warnings: list[str]

    @cached_property
    def backend(self) -> Tokenizer:
        """The tokenizer itself. It is shared between callers, so it must not be changed."""
        tokenizer = Tokenizer.from_str(self.serialized)
        tokenizer.encode_special_tokens = self.split_special_tokens
        return tokenizer
