"""The limits on one HTTP request, which bound the front process's memory and its longest pause."""

MAX_GENERATIONS = 8192
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 256
MAX_PICKED_TOKENS = 1024  # in token_ids_logprob, and in logit_bias
MAX_PROMPT_CHARACTERS = 8_000_000
MAX_CHARACTERS_PER_TOKEN = 64  # beyond this a text cannot fit, and is refused without tokenizing it
MAX_CHAT_BYTES = 32 << 20

# These are sums over a request's generations.
MAX_PROMPT_TOKENS = 16_000_000
MAX_OUTPUT_TOKENS = 1 << 24
MAX_LOGPROB_ENTRIES = 1 << 22
MAX_ROUTED_ENTRIES = 1 << 25  # one for each token, layer and chosen expert
MAX_STOP_BYTES = 1 << 19  # of each one's longest stop string, which is what a step may have to decode again

MAX_JSON_VALUES = 18_000_000
MAX_JSON_NON_NUMBERS = 500_000  # strings, keys, lists, objects, booleans and nulls
