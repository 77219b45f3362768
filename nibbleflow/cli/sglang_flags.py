"""SGLang's launch flags that choose among things of which nibbleflow has one."""

import logging
from typing import NamedTuple

from nibbleflow.errors import UsageError

log = logging.getLogger(__name__)


class Flag(NamedTuple):
    """One of SGLang's flags that takes a value."""

    neutral: tuple[str, ...]  # values that ask for what happens anyway
    instead: str | None = None  # what other values get; without it they are refused


FLAGS = {
    "--moe-runner-backend": Flag(
        ("auto",), "its own grouped W4A16 kernel on Hopper, Humming on other cards, and torch on a CPU"
    ),
    "--fp4-gemm-backend": Flag(("auto",), "Humming and its own W4A16 kernels on a GPU, and torch on a CPU"),
    "--fp8-gemm-backend": Flag(("auto",), "no FP8 products"),
    **dict.fromkeys(
        ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend"),
        Flag((), "FlashInfer and its own kernels on a GPU, and torch on a CPU"),
    ),
    "--grammar-backend": Flag(("none",), "no grammars, and refuses requests that use one"),
    "--schedule-policy": Flag(("fcfs",), "one queue, in order of arrival"),
    "--max-prefill-tokens": Flag((), "only --chunked-prefill-size"),
    "--sampling-backend": Flag((), "its own sampler"),
    "--dtype": Flag(("auto",), "bf16 activations on a GPU, and fp32 on a CPU"),
    "--page-size": Flag(("16",), "pages of 16 tokens"),
    "--cuda-graph-max-bs-prefill": Flag((), "its decoding graphs for up to 512 prompt tokens"),
    "--log-level": Flag(("info",), "one level of logging"),
    "--speculative-eagle-topk": Flag(("1",), "one chain of drafts, and no tree"),
    "--speculative-ngram-min-bfs-breadth": Flag(("1",), "one chain of drafts, and no tree"),
    "--speculative-ngram-max-bfs-breadth": Flag(("1",), "one chain of drafts, and no tree"),
    **dict.fromkeys(
        (
            "--speculative-ngram-match-type",
            "--speculative-ngram-max-trie-depth",
            "--speculative-ngram-capacity",
        ),
        Flag((), "drafts from the longest match in the request's own text"),
    ),
    "--load-format": Flag(("auto", "safetensors")),
    "--tokenizer-mode": Flag(("auto",)),
    "--moe-a2a-backend": Flag(("none",)),
    **dict.fromkeys(("--dp", "--dp-size", "--data-parallel-size", "--nnodes"), Flag(("1",))),
    "--node-rank": Flag(("0",)),
    "--gpu-id-step": Flag(("1",)),
    **dict.fromkeys(("--pp-size", "--pipeline-parallel-size"), Flag(("1",))),
    **dict.fromkeys(("--ep", "--ep-size", "--expert-parallel-size"), Flag(("1",))),
}
SWITCHES = {
    "--enable-metrics": None,  # they are always on
    "--skip-server-warmup": None,
    "--log-requests": "requests are never logged",
    "--trust-remote-code": "no code from a model's folder is ever run",
    "--disable-prefill-cuda-graph": "short prompts still run under the decoding graphs",
}


def accepted_flags() -> list[str]:
    """List the accepted flags. One that has no substitute is shown with the values that it may have."""
    return sorted(
        [
            *SWITCHES,
            *(name for name, flag in FLAGS.items() if flag.instead),
            *(f"{name} {'|'.join(flag.neutral)}" for name, flag in FLAGS.items() if not flag.instead),
        ]
    )


def accept_or_refuse(arguments: list[str]) -> None:
    """Warn of each flag that has no effect here, and raise UsageError for one that cannot be honoured."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument in SWITCHES:
            if note := SWITCHES[argument]:
                log.warning("%s has no effect: %s.", argument, note)
            continue
        name, has_equals, value = argument.partition("=")
        if name not in FLAGS:
            raise UsageError(f"{name} is not supported. `nibbleflow serve --help` lists what is.")
        if not has_equals:
            value = next(remaining, "")
        if not value or value.startswith("--"):
            raise UsageError(f"{name} needs a value.")
        flag = FLAGS[name]
        if value in flag.neutral:
            continue
        if not flag.instead:
            raise UsageError(f"{name} is not supported, except as {' or '.join(flag.neutral)}.")
        log.warning("%s %s is not used: nibbleflow has %s.", name, value, flag.instead)
