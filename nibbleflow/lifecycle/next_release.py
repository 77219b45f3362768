"""Gives a release that did not pass the next command to try."""

import shlex

from nibbleflow.evaluate.advice import HEADROOM, Advice, more_evidence
from nibbleflow.evaluate.options import AUTO_RESERVE, GSM8K_TRAIN
from nibbleflow.evaluate.reserve import GSM8K_TRAIN_NAME
from nibbleflow.evaluate.results import Result
from nibbleflow.lifecycle.options import AUTO_SHARE, FP8_SHARES, ReleaseOptions
from nibbleflow.options.commands import command_line

MAX_SHARE = 0.9


def with_next_command(result: Result, is_gsm8k: bool) -> Result:
    """Add the advice to a result's verdict, unless that is a pass."""
    verdict = result.verdict
    if verdict.outcome == "pass":
        return result
    options = ReleaseOptions.from_values(result.parameters)
    beyond_dataset = _larger_reserve(result, options, is_gsm8k)
    advice = more_evidence(verdict, result.candidate, options, beyond_dataset)
    advice = advice or _with_new_logs(_better_candidate(result, options), options)
    if advice:
        reason = advice.reason
        command = command_line(["release"], ReleaseOptions, result.parameters | advice.changes)
    else:
        reason = "No other candidate is likely to pass. Force it only if the report's lost answers are fine."
        store = ["--store", options.store] if options.store else []
        reference = f"{result.name}@{result.version}"
        command = shlex.join(
            [
                "nibbleflow",
                "promote",
                reference,
                "--alias",
                result.alias,
                *store,
                "--force",
                "--reason",
                "WHY",
            ]
        )
    update = {"next_reason": reason, "next_command": command}
    return result.model_copy(update={"verdict": verdict.model_copy(update=update)})


def _with_new_logs(advice: Advice | None, options: ReleaseOptions) -> Advice | None:
    """Keep a new candidate from being judged on the logs of this one."""
    if not (advice and options.has_logged_suites):
        return advice
    suites = [
        suite | {"candidate_log": "FILE"} if "candidate_log" in suite else suite
        for suite in options.suite or []
    ]
    remedy = "First make it with --no-promote and without lm-eval's logs, and put its own log into FILE."
    return Advice(f"{advice.reason} {remedy}", advice.changes | {"suite": suites})


def _larger_reserve(result: Result, options: ReleaseOptions, is_gsm8k: bool) -> Advice | None:
    """Say how to get a reserve, or more of it. After GSM8K's train split there is nothing more."""
    verdict = result.verdict
    if (
        verdict.looks
        and verdict.looks[-1].questions - verdict.looks[0].questions == options.reserve_questions
    ):
        return Advice(
            "Use the whole reserve.", {"reserve_questions": None, "reserve": _named(options.reserve)}
        )
    if verdict.reserve == GSM8K_TRAIN_NAME:
        return None
    if is_gsm8k and result.candidate.protocol.name != "sglang":
        return Advice("GSM8K's train split has over 7,000 more.", {"reserve": GSM8K_TRAIN})
    wanted = HEADROOM * (verdict.more_questions or 0)
    source = "your reserve's and " if verdict.reserve else ""
    return Advice(f"Put {source}about {wanted:,} further ones into FILE.", {"reserve": "FILE"})


def _named(reserve: str) -> str:
    return GSM8K_TRAIN if reserve == AUTO_RESERVE else reserve


def _better_candidate(result: Result, options: ReleaseOptions) -> Advice | None:
    """Name the cheapest change that makes a candidate which is closer to its source."""
    if options.candidate is not None:
        return Advice(
            "That checkpoint is not close enough to its source, so let nibbleflow make one.",
            {"candidate": None},
        )
    if _only_production_is_better(result):
        return None
    if result.recipe != "gptq" or options.calibration_tokens or not options.smoothing:
        changes = {"recipe": "gptq", "calibration_tokens": None, "smoothing": True}
        return Advice("gptq on the whole calibration text loses the least at the same size.", changes)
    if options.fp8_share == 0:
        changes = {"recipe": "gptq", "fp8_share": AUTO_SHARE}
        return Advice(
            "Plain NVFP4 cannot be proved here, so keep the most sensitive weights in FP8.", changes
        )
    share = result.repair.steps[-1].fp8_share if result.repair else float(options.fp8_share)
    larger = next((step for step in (*FP8_SHARES, 0.6, MAX_SHARE) if step >= 1.25 * share and step > 0), None)
    if larger is None:
        return None
    return Advice(f"An FP8 share of {share:g} is not enough.", {"recipe": "gptq", "fp8_share": larger})


def _only_production_is_better(result: Result) -> bool:
    """Say whether the candidate is as good as its source, which is itself worse than production."""
    not_passed = [check for check in result.verdict.checks if check.outcome != "pass"]
    return all(check.name.endswith("production") and check.outcome == "fail" for check in not_passed)
