"""The commands nightly, rollout and up."""

import signal
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from nibbleflow import settings
from nibbleflow.cli.options import Json, Token, use_token
from nibbleflow.cli.output import show
from nibbleflow.cli.releasing import start_prefect
from nibbleflow.lifecycle.options import NightlyOptions, NoticeOptions
from nibbleflow.lifecycle.rollout_options import RolloutOptions


def nightly(options: NightlyOptions, token: Token = None, as_json: Json = False) -> None:
    """Check that the models in production are still as good as they were.

    If a model's source has changed, it is released again first. Production is then evaluated, and compared
    with earlier nights. The exit status is 1 after a regression or an error.
    """
    use_token(token)
    start_prefect()

    from nibbleflow.evaluate.nights import BadNightError
    from nibbleflow.flows import nightly as flows

    try:
        nights = flows.nightly(**options.to_values())
    except BadNightError as error:
        nights = error.nights
    rows: list[tuple[str, str]] = []
    for night in nights:
        if rows:
            rows.append(("", ""))
        rows += night.summary()
    show(as_json, {"nights": [night.model_dump(mode="json") for night in nights]}, rows)
    raise typer.Exit(0 if all(night.is_good for night in nights) else 1)


def rollout(options: RolloutOptions, as_json: Json = False) -> None:
    """Load a stored version into running servers, without restarting them.

    One server, the canary, is reloaded and tested before the others. If anything fails, every server goes
    back to the weights that it had.
    """
    from nibbleflow.client.fleet import check_urls
    from nibbleflow.registry.names import split_reference

    options = replace(options, urls=check_urls(options.urls))  # before Prefect records a key in one of them
    name, _ = split_reference(options.reference)
    start_prefect()

    from nibbleflow.flows import rollout as flows

    engines = flows.rollout(**options.to_values())
    version = engines.pop("version")
    rows = [("Version", f"{name}@{version}"), *engines.items()]
    show(as_json, {"name": name, "version": version, "engines": engines}, rows)


def up(
    options: NoticeOptions,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="Serve Prefect's API and web pages on this port.")
    ] = 4200,
) -> None:
    """Run nibbleflow as a service, which takes releases and runs the nightly check.

    This starts a local Prefect server and a worker, deploys every flow, and runs until it is interrupted.
    """
    from nibbleflow.flows.local import run_locally
    from nibbleflow.registry.registry import Registry

    environment = {"NIBBLEFLOW_STORE": Registry(options.store).url, "NIBBLEFLOW_HOME": str(settings.home())}
    if options.notify:
        environment["NIBBLEFLOW_NOTIFY"] = options.notify
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_locally(port, environment)
