"""The commands eval and compare."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nibbleflow.cli.options import Json, Token, use_token
from nibbleflow.cli.output import show
from nibbleflow.errors import UsageError
from nibbleflow.evaluate.options import AUTO_SCORER, NAMED_SETS, GateOptions, RemoteOptions, TaskOptions
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.base import declared_options
from nibbleflow.options.commands import command_line
from nibbleflow.options.common import MODEL_HELP, HubOptions, LaunchOptions, StoreOptions

if TYPE_CHECKING:
    from nibbleflow.evaluate.evaluation import Evaluation
    from nibbleflow.evaluate.results import Judgement
    from nibbleflow.evaluate.task import EvalTask

SIDE_HELP = "Give a model, a server's URL, or a file that `eval --json` wrote."
REFERENCE = "the reference"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(RemoteOptions, HubOptions, StoreOptions, LaunchOptions, TaskOptions):
    """What is asked, and how a model or a server is reached."""


def evaluate(
    model_or_url: Annotated[
        str,
        typer.Argument(help=f"{MODEL_HELP} It may also be the URL of an SGLang or OpenAI-compatible server."),
    ],
    options: EvalOptions,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Score a model, or a running server, on GSM8K or on your own questions."""
    from nibbleflow.evaluate.task import load_task

    if options.emulate_w4a4 and _is_url(model_or_url):
        raise UsageError("--emulate-w4a4 is for a model. Give it to `serve` instead.")
    _check_engine(options, will_launch=not _is_url(model_or_url))
    if options.has_logged_suites:
        raise UsageError("A suite of lm-eval's logs is about two models. Give it to `compare` or `release`.")
    use_token(token)
    task = load_task(options, options.only(HubOptions))
    result = _evaluate(model_or_url, task, options)
    rows = [
        *_score_rows(result),
        ("Speed", f"{result.speed:,.0f} output tokens/s, {result.seconds:.1f} s"),
        (
            "Latency",
            f"median {result.latency['median']:.2f} s, 95th percentile {result.latency['p95']:.2f} s",
        ),
        ("Engine", result.engine),
        (
            "Weights",
            result.weight_version or "not named by the server, so a reload would have gone unnoticed",
        ),
    ]
    if result.probe and result.probe.problem:
        rows.append(("No fidelity", result.probe.problem))
    for name, suite in result.suites.items():
        rows += [(f"{label} in {name}", text) for label, text in _score_rows(suite)]
    rows += [("Warning", warning) for each in (result, *result.suites.values()) for warning in each.warnings]
    show(as_json, result.model_dump(mode="json"), rows)


def _score_rows(result: "Evaluation") -> list[tuple[str, str]]:
    from nibbleflow.evaluate.reply_changes import is_repeating

    questions = ("Questions", result.describe_task())
    cut_off = f"{result.truncated / result.total:.1%} cut off"
    if not result.has_labels:
        repeating = sum(map(is_repeating, result.answers)) / result.total
        return [
            questions,
            ("Replies", f"{result.total:,}, with {cut_off} and {repeating:.1%} repeating themselves"),
        ]
    answers = f"{result.invalid / result.total:.1%} without an answer, {cut_off}"
    return [("Accuracy", result.describe_score()), questions, ("Answers", answers)]


def compare(
    reference: Annotated[str, typer.Argument(metavar="A", help=f"The reference. {SIDE_HELP}")],
    candidate: Annotated[str, typer.Argument(metavar="B", help=f"The candidate. {SIDE_HELP}")],
    options: EvalOptions,
    gate: GateOptions,
    report: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the HTML report here.")] = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Judge the candidate B against the reference A, question by question. Only a pass exits with 0."""
    from nibbleflow.evaluate.comparison import EvaluationPair
    from nibbleflow.evaluate.evaluation import read_evaluation, require_comparable
    from nibbleflow.evaluate.gate import judge
    from nibbleflow.evaluate.lm_eval_logs import load_logged_suites, with_logged_suites
    from nibbleflow.evaluate.regrading import regraded_without_task
    from nibbleflow.evaluate.report import Heading, report_page
    from nibbleflow.evaluate.results import Judgement
    from nibbleflow.evaluate.task import load_task

    if report and not report.parent.is_dir():
        raise UsageError(f"The report cannot be written: there is no folder {report.parent}.")
    if options.emulate_w4a4 and (_is_url(candidate) or _is_saved(candidate)):
        raise UsageError("--emulate-w4a4 is for B, which must then be a model.")
    will_launch = any(not (_is_url(side) or _is_saved(side)) for side in (reference, candidate))
    _check_engine(options, will_launch)
    load_logged_suites(options)  # so that logs which cannot be paired are refused before any model runs
    use_token(token)
    before = regraded_without_task(read_evaluation(Path(reference))) if _is_saved(reference) else None
    after = regraded_without_task(read_evaluation(Path(candidate))) if _is_saved(candidate) else None
    if after and not all(each.has_labels for each in (after, *after.suites.values())):
        raise UsageError("Without labels B must read A's replies, so give B as a model or a URL.")
    if before and after and any(not suite.source_log for suite in options.suites):
        raise UsageError("Two saved evaluations have their suites already. Give --suite to `eval` instead.")
    if before is None or after is None:
        task = load_task(options, options.only(HubOptions))
        if saved := before or after:
            require_comparable(saved.conditions, task.conditions)
        before = before or _evaluate(reference, task, replace(options, emulate_w4a4=False))
        after = after or _evaluate(candidate, task.reading_replies_of(before), options)
    before, after = with_logged_suites(EvaluationPair(before, after), options)
    with_fidelity = options.fidelity_texts != 0 or not before.has_labels
    verdict = judge(after, {REFERENCE: before}, gate, with_fidelity, suite_margins=options.suite_margins)
    judgement = Judgement(verdict=verdict, source=before, candidate=after)
    if verdict.outcome != "pass":
        verdict.next_reason, verdict.next_command = _next_step(
            judgement, [reference, candidate], options, gate
        )
    facts = [
        ("Questions", before.describe_task()),
        ("Reference", f"{before.model}, {before.describe_score()}"),
        ("Candidate", f"{after.model}, {after.describe_score()}"),
        ("Engine", " against ".join(dict.fromkeys([after.engine, before.engine]))),
    ]
    if paired := verdict.comparisons.get(REFERENCE):
        counts = f"{paired.lost} lost, {paired.gained} gained"
        facts.append(("Paired", f"{counts}; one-sided exact p = {paired.p_value:.2g}"))
    facts += judgement.suite_rows()
    rows = judgement.verdict_rows() + facts
    if report:
        rows.append(("Report", str(report.absolute())))
    show(as_json, judgement.brief(), rows + judgement.advice_rows())
    if report:
        command = _compare_command([reference, candidate], options.to_values() | gate.to_values())
        heading = Heading(f"{after.model} against {before.model}", datetime.now(UTC), command)
        report.write_text(report_page(judgement, heading, facts, REFERENCE), "utf-8")
    raise typer.Exit(0 if verdict.outcome == "pass" else 1)


def _next_step(
    judgement: "Judgement", sides: list[str], options: EvalOptions, gate: GateOptions
) -> tuple[str, str]:
    """Return the reason for the next command after a comparison that did not pass, and the command."""
    from nibbleflow.evaluate.advice import Advice, more_evidence
    from nibbleflow.evaluate.evaluation import LM_EVAL
    from nibbleflow.evaluate.fidelity import QUESTIONS

    source = judgement.source
    models = [str(source.model), str(judgement.candidate.model)]
    values = options.to_values() | gate.to_values()
    if all(map(_is_saved, sides)):  # the options given here then say nothing of what was asked
        protocol = source.protocol.model_dump()
        asked = {name: suite for name, suite in source.suites.items() if suite.engine != LM_EVAL}
        suites = [{"name": name, **_asked_again(suite)} for name, suite in asked.items()]
        values |= protocol | {
            **_asked_again(source),
            "suite": [*(options.suite or []), *suites] or None,
            "num_questions": source.total // source.protocol.trials,
            "max_new_tokens": source.max_new_tokens,
            "protocol": protocol["name"],
            "top_k": max(protocol["top_k"], 0) or None,
        }
        if options.fidelity_texts is None and source.probe:
            values["fidelity_texts"] = len(source.probe.readings.get(QUESTIONS, [])) or None
    task = TaskOptions.from_values({name: values[name] for name in declared_options(TaskOptions)})
    more = Advice("Put these and further ones into FILE.", {"dataset": "FILE"})
    if advice := more_evidence(
        judgement.verdict, judgement.candidate, task, None if source.dataset in NAMED_SETS else more
    ):
        needs_new_answers = advice.changes != {"fidelity_texts": 0}
        return advice.reason, _compare_command(
            models if needs_new_answers else sides, values | advice.changes
        )
    reason = "B is not proved close enough. A release makes a closer checkpoint of A, and has more questions."
    values |= {"model": "SOURCE" if _is_url(models[0]) else models[0], "name": "NAME", "fp8_share": "auto"}
    return reason, command_line(["release"], ReleaseOptions, values)


def _asked_again(saved: "Evaluation") -> dict[str, Any]:
    """Return the options for a saved evaluation's data set, as far as it has recorded them."""
    scorer = saved.scorer if saved.scorer in ("exact", "json") else AUTO_SCORER
    return {
        "dataset": saved.dataset,
        "scorer": "MODULE:FUNCTION" if saved.scorer_code else scorer,
        "num_shots": saved.num_shots,
    }


def _compare_command(sides: list[str], values: dict[str, Any]) -> str:
    command = command_line(["compare", *sides], EvalOptions, values | {"api_key": None})
    return command + command_line([], GateOptions, values).removeprefix("nibbleflow")


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _is_saved(name: str) -> bool:
    if _is_url(name) or Path(name).is_dir():
        return False
    return Path(name).is_file() or name.endswith(".json")


def _check_engine(options: EvalOptions, will_launch: bool) -> None:
    """Refuse, before any download, an engine that cannot be started or that nothing would use."""
    from nibbleflow.client.launchers import launcher_for

    if will_launch:
        launcher_for(options).check()
    elif options.engine != "auto":
        raise UsageError(f"--engine {options.engine} launches a server for a model, and no model is given.")


def _evaluate(model_or_url: str, task: "EvalTask", options: EvalOptions) -> "Evaluation":
    """Ask a running server, or an engine that is launched for the model."""
    from nibbleflow.client.launchers import launcher_for
    from nibbleflow.evaluate import run
    from nibbleflow.evaluate.launched import evaluate_launched
    from nibbleflow.evaluate.servers import ModelServer
    from nibbleflow.registry.locate import locate

    if _is_url(model_or_url):
        with ModelServer(model_or_url, options.api_key, options.served_model) as server:
            return run.evaluate(server, task, None, options.parallel)
    snapshot = locate(model_or_url, options.store, options.only(HubOptions))
    launcher = launcher_for(options)
    flags = launcher.flags(snapshot.path)
    if options.emulate_w4a4 and "--emulate-w4a4" not in flags:
        raise UsageError(f"--emulate-w4a4 needs NVFP4 activation scales, which {snapshot.model} lacks.")
    with launcher.start(snapshot.path, flags) as process:
        process.wait_until_ready()
        return evaluate_launched(process, task, snapshot.model, options.parallel)
