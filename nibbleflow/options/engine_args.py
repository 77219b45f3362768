"""Refuses the arguments for SGLang or vLLM that would undo what the launcher sets."""

from collections.abc import Sequence

from nibbleflow.errors import UsageError

RESERVED_FLAGS = {
    "nibbleflow names the model": (
        "--model",
        "--model-path",
        "--served-model-name",
        "--tokenizer",
        "--tokenizer-path",
        "--hf-config-path",
        "--weight-version",
    ),
    "the server listens on a loopback port that nibbleflow chooses": ("--host", "--port", "--uds"),
    "give --tp to nibbleflow instead": ("--tp-size", "--tensor-parallel-size", "-tp"),
    "the server is private to this run, and arguments are recorded": ("--api-key", "--admin-api-key"),
    "a file's settings can be neither checked nor recorded, so give each as an argument": ("--config",),
    "it would delete the checkpoint": ("--delete-ckpt-after-loading",),
}


def check_engine_args(arguments: Sequence[str]) -> None:
    """Raise UsageError, naming the argument and the reason, if one of them cannot be passed on."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if "\0" in argument:
            raise UsageError("--engine-arg cannot hold a NUL character.")
        spelling, _, value = argument.partition("=")
        flag = spelling.replace("_", "-")  # vLLM takes either
        if not flag.startswith("-") or flag == "-":
            continue
        # Both servers take any unambiguous beginning of a flag for the whole.
        for reason, reserved_flags in RESERVED_FLAGS.items():
            if any(reserved.startswith(flag) for reserved in reserved_flags):
                raise UsageError(f"--engine-arg cannot be {spelling}: {reason}.")
        if "--load-format".startswith(flag) and (value or following).lower() == "dummy":
            raise UsageError(f"--engine-arg cannot be {spelling} dummy: the weights would be random.")
