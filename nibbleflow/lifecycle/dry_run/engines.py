"""Says which engine a release would choose, from a model's configuration alone."""

from nibbleflow.client.launchers import launcher_for
from nibbleflow.engine.backends.device import choose_device, gpu_unsupported_reason
from nibbleflow.errors import UnsupportedError
from nibbleflow.lifecycle.dry_run.plan import Engine
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.models.families import read_architecture
from nibbleflow.registry.locations import Configuration


def plan_engine(options: ReleaseOptions, role: str, model: Configuration) -> Engine:
    """Name the engine for a model. Raise UnsupportedError if the one that is asked for cannot run it."""
    if options.evaluate_on:
        reason = f"The worker of {options.evaluate_on} decides."
        return Engine(role=role, name=options.engine, device=None, reason=reason)
    if options.launches_peer:
        launcher = launcher_for(options)
        device = "cuda" if launcher.uses_gpu() else "cpu"
        reason = f"--engine asks for it, and it is {launcher.identity()}."
        return Engine(role=role, name=options.engine, device=device, reason=reason)

    device = choose_device(options.device)
    obstacle = "--engine asks for it." if options.engine == "reference" else _builtin_obstacle(model, device)
    if not obstacle:
        return Engine(role=role, name="builtin", device=device, reason="It can run this model here.")
    if options.engine == "builtin":
        raise UnsupportedError(f"{obstacle} Use --engine reference.")
    if options.tp_size > 1:
        raise UnsupportedError(
            f"The reference engine does not support --tp {options.tp_size}. Why it was chosen: {obstacle}"
        )
    return Engine(role=role, name="reference", device=device, reason=obstacle)


def _builtin_obstacle(model: Configuration, device: str) -> str | None:
    if model.summary.builtin_obstacle or device == "cpu":
        return model.summary.builtin_obstacle
    obstacle = gpu_unsupported_reason(read_architecture(model.config))
    return obstacle and f"The built-in engine cannot use this GPU: {obstacle}."
