"""eval and compare."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from nibbleflow.cli import groups, options
from nibbleflow.cli.groups import Values, takes
from nibbleflow.cli.output import show
from nibbleflow.errors import UsageError

if TYPE_CHECKING:
    from nibbleflow.evaluate.evaluation import Evaluation
    from nibbleflow.evaluate.task import EvalTask
    from nibbleflow.files.hub import HubOptions

SUBJECT = "A file of `eval --json`, a server's URL, or a model."


@takes(task=groups.task, place=groups.place, server=groups.server)
def evaluate(
    model_or_url: Annotated[
        str, Argument(help=f"An SGLang or OpenAI-compatible server's URL, or a model. {options.MODEL_HELP}")
    ],
    task: Values,
    place: Values,
    server: Values,
    token: options.Token = None,
    as_json: options.Json = False,
) -> None:
    """Score a model, or a running server, on GSM8K or your own questions."""
    from nibbleflow.evaluate.task import TaskOptions

    if place["emulate_w4a4"] and _is_url(model_or_url):
        raise UsageError("--emulate-w4a4 is for a model. Give it to `serve` instead.")
    options.use_token(token)
    result = _evaluate(model_or_url, TaskOptions(**task).load(_hub(place)), place, server)
    total, latency = result.total, result.latency
    rows = [
        ("Accuracy", result.score()),
        ("Questions", result.questions()),
        ("Answers", f"{result.invalid / total:.1%} without a number, {result.truncated / total:.1%} cut off"),
        ("Speed", f"{result.speed:,.0f} output tokens/s, {result.seconds:.1f} s"),
        ("Latency", f"median {latency['median']:.2f} s, 95th percentile {latency['p95']:.2f} s"),
        ("Engine", result.engine),
        (
            "Weights",
            result.weight_version or "not named by the server, so a reload would have gone unnoticed",
        ),
    ]
    if result.probe and result.probe.problem:
        rows.append(("No fidelity", result.probe.problem))
    show(as_json, result.model_dump(mode="json"), rows)


@takes(task=groups.task, gate=groups.gate, place=groups.place, server=groups.server)
def compare(
    reference: Annotated[str, Argument(metavar="A", help=f"The reference. {SUBJECT}")],
    candidate: Annotated[str, Argument(metavar="B", help="The candidate, likewise.")],
    task: Values,
    gate: Values,
    place: Values,
    server: Values,
    report: Annotated[Path | None, Option(dir_okay=False, help="Write the HTML report here.")] = None,
    token: options.Token = None,
    as_json: options.Json = False,
) -> None:
    """Judge B against A, question by question; exit 0 only on a pass."""
    from nibbleflow.evaluate.evaluation import read_evaluation, require_comparable
    from nibbleflow.evaluate.gate import GateOptions, judge
    from nibbleflow.evaluate.report import report_page
    from nibbleflow.evaluate.results import Judgement
    from nibbleflow.evaluate.task import TaskOptions

    policy, wanted = GateOptions(**gate), TaskOptions(**task)
    if report and not report.parent.is_dir():
        raise UsageError(f"The report cannot be written: there is no folder {report.parent}.")
    if place["emulate_w4a4"] and (_is_url(candidate) or _is_saved(candidate)):
        raise UsageError("--emulate-w4a4 is for B, which must then be a model.")
    options.use_token(token)
    runs = [read_evaluation(Path(name)) if _is_saved(name) else None for name in (reference, candidate)]
    if None in runs:
        questions = wanted.load(_hub(place))
        for saved in filter(None, runs):
            require_comparable(saved.conditions, questions.conditions)
    before = runs[0] or _evaluate(reference, questions, place | {"emulate_w4a4": False}, server)
    after = runs[1] or _evaluate(candidate, questions, place, server)
    verdict = judge(after, {"the reference": before}, policy, wanted.fidelity_texts != 0)
    judgement = Judgement(verdict=verdict, source=before, candidate=after)
    paired = verdict.comparisons["the reference"]
    facts = [
        ("Questions", before.questions()),
        ("Reference", f"{before.model}, {before.score()}"),
        ("Candidate", f"{after.model}, {after.score()}"),
        ("Paired", f"{paired.lost} lost, {paired.gained} gained; one-sided exact p = {paired.p_value:.2g}"),
    ]
    rows = judgement.verdict_rows() + facts + ([("Report", str(report.absolute()))] if report else [])
    show(as_json, judgement.brief(), rows)
    if report:
        report.write_text(report_page(judgement, f"{after.model} against {before.model}", facts), "utf-8")
    raise typer.Exit(verdict.outcome != "pass")


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _is_saved(name: str) -> bool:
    return not _is_url(name) and not Path(name).is_dir() and (Path(name).is_file() or name.endswith(".json"))


def _hub(place: Values) -> "HubOptions":
    return options.hub_options(
        place["revision"], place["cache_dir"] and Path(place["cache_dir"]), place["offline"], None
    )


def _evaluate(name: str, task: "EvalTask", place: Values, server: Values) -> "Evaluation":
    from nibbleflow.client.launch import EngineProcess
    from nibbleflow.evaluate import run
    from nibbleflow.evaluate.servers import ModelServer
    from nibbleflow.registry.locate import locate

    with ExitStack() as stack:
        if _is_url(name):
            asked, label = ModelServer(name, server["api_key"], server["served_model"]), None
        else:
            found = locate(name, place["store"], _hub(place))
            flags = [f"--tp={place['tp_size']}", *["--emulate-w4a4"] * place["emulate_w4a4"]]
            engine = stack.enter_context(EngineProcess(found.path, place["device"], flags))
            asked, label = ModelServer(engine.wait_until_ready().url), found.model
        return run.evaluate(stack.enter_context(asked), task, label, server["parallel"])
