"""Finds questions that cannot fit a model's context, before any weights are fetched."""

from tokenizers import Tokenizer

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.protocols import Prompt
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.locations import Location


def require_fitting_questions(
    options: ReleaseOptions, task: EvalTask, source: Location | AdapterOnBase
) -> None:
    """Raise NibbleflowError if a prompt and its answer cannot fit the source's context."""
    configuration = source.read_configuration()
    configuration.summary.require_source(options.model)
    if options.engine_arg:  # these may set another context
        return
    context_length = configuration.summary.context_length
    if options.engine not in ("auto", "builtin"):  # only the built-in engine stops at a sliding window
        context_length = max(context_length, configuration.config.get("max_position_embeddings") or 0)
    tokenizer = source.load_tokenizer()
    for each in task.with_suites:
        _require_fit(each, tokenizer, context_length, options.model)


def _require_fit(task: EvalTask, tokenizer: Tokenizer, context_length: int, model: str) -> None:
    lengths = [_count_tokens(tokenizer, prompt) for prompt in task.prompts()]
    num_too_long = sum(length + task.max_new_tokens > context_length for length in lengths)
    if num_too_long:
        longest = max(lengths)
        index = lengths.index(longest)
        raise NibbleflowError(
            f"{num_too_long} of the {len(lengths)} questions of {task.name} exceed the context length of "
            f"{model}, which is {context_length:,} tokens. Question {index + 1} has {longest:,} "
            f"with its shots ({task.problems[index].row.location}), and its answer may have "
            f"{task.max_new_tokens:,}. "
            "Lower --num-shots or --max-new-tokens, or leave those questions out."
        )


def _count_tokens(tokenizer: Tokenizer, prompt: Prompt) -> int:
    """Count a prompt's tokens without those that a chat template adds, which only an engine knows."""
    if isinstance(prompt, str):
        return len(tokenizer.encode(prompt))
    return sum(len(tokenizer.encode(message["content"], add_special_tokens=False)) for message in prompt)
