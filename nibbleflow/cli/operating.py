"""nightly, rollout and up."""

import signal
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

from nibbleflow import settings
from nibbleflow.cli import groups, options
from nibbleflow.cli.groups import Values, takes
from nibbleflow.cli.output import show
from nibbleflow.cli.releasing import start_prefect

Notify = Annotated[
    str | None, Option(help="A Prefect notification block, as TYPE/NAME.", show_default="$NIBBLEFLOW_NOTIFY")
]


@takes(changes=groups.as_released)
def nightly(
    changes: Values,
    name: Annotated[str | None, Argument(help="The model's name in the store.", show_default="all")] = None,
    alias: Annotated[str, Option(help="The alias to watch.")] = settings.PRODUCTION,
    notify: Notify = None,
    release_upstream: Annotated[bool, Option(help="Release the source if it has changed.")] = True,
    accept: Annotated[bool, Option("--accept", help="Take tonight as the new normal.")] = False,
    num_questions: Annotated[int | None, groups.like_release("Ask only the first so many.")] = None,
    device: options.Device = options.DeviceName.auto,
    tp_size: Annotated[
        int | None,
        Option("--tp", "--tp-size", min=1, help="GPUs that share the model.", show_default="as released"),
    ] = None,
    token: options.Token = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Release a new upstream revision and evaluate production again; exit 1 on a regression."""
    options.use_token(token)
    start_prefect()

    from nibbleflow.evaluate.nights import BadNightError
    from nibbleflow.flows import nightly as flows

    given: Values = {"alias": alias, "notify": notify, "release_upstream": release_upstream, "accept": accept}
    given |= {"num_questions": num_questions, "device": device.value, "tp_size": tp_size, "store": store}
    try:
        nights: Any = flows.nightly(name, **given | changes)
    except BadNightError as error:
        nights = error.nights
    rows = [row for night in nights for row in (("", ""), *night.summary())]
    show(as_json, {"nights": [night.model_dump(mode="json") for night in nights]}, rows[1:])
    raise typer.Exit(not all(night.is_good for night in nights))


@takes(changes=groups.as_released)
def rollout(
    reference: options.Reference,
    urls: Annotated[list[str], Argument(metavar="URL...", help="Engines, ours or SGLang. The canary first.")],
    changes: Values,
    shared_folder: Annotated[str | None, Option(help="For SGLang: a folder that its hosts can see.")] = None,
    server_folder: Annotated[str | None, Option(help="That folder's path there, if it differs.")] = None,
    num_questions: Annotated[int, Option(min=1, help="For the canary.")] = settings.CANARY_QUESTIONS,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Reload running engines to a version: a canary first, then the rest. On a failure all go back."""
    from nibbleflow.client.fleet import check_urls
    from nibbleflow.registry.names import split_reference

    urls, (name, _) = check_urls(urls), split_reference(reference)  # before Prefect records them
    start_prefect()

    from nibbleflow.flows import rollout as flows

    folders: Values = {"shared_folder": shared_folder, "server_folder": server_folder}
    engines: Any = flows.rollout(
        reference, urls, num_questions=num_questions, store=store, **folders | changes
    )
    version = engines.pop("version")
    rows = [("Version", f"{name}@{version}"), *engines.items()]
    show(as_json, {"name": name, "version": version, "engines": engines}, rows)


def up(
    port: Annotated[int, Option(min=1, max=65535, help="Of Prefect's server and pages.")] = 4200,
    notify: Notify = None,
    store: options.Store = None,
) -> None:
    """Run a local Prefect server and worker with the flows deployed, until interrupted."""
    from nibbleflow.flows.local import run_locally
    from nibbleflow.registry.registry import Registry

    environment = {"NIBBLEFLOW_STORE": Registry(store).url, "NIBBLEFLOW_HOME": str(settings.home())}
    for sign in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(sign, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_locally(port, environment | ({"NIBBLEFLOW_NOTIFY": notify} if notify else {}))
