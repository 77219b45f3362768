"""The process groups that the engine is in."""

from nibbleflow.engine.server.training.group import TrainerGroup
from nibbleflow.engine.server.training.schema import JoinBody
from nibbleflow.engine.server.training.update import UpdateError, require_pushes
from nibbleflow.engine.server.worker_client import WorkerClient


class Groups:
    """Every group that the engine has joined, by name. One that it has left keeps its name."""

    def __init__(self, worker: WorkerClient, timeout: float) -> None:
        self._worker = worker
        self._timeout = timeout
        self._by_name: dict[str, TrainerGroup] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def joined(self, name: str) -> TrainerGroup:
        group = self._by_name.get(name)
        if not (group and group.is_joined):
            raise UpdateError(f"The engine is in no group named {name}. Call /init_weights_update_group.")
        return group

    async def join(self, body: JoinBody) -> None:
        """Join a trainer's group, after leaving any of the same name."""
        require_pushes(self._worker)
        info = self._worker.require_serving()
        if body.rank_offset + info["tp_size"] > body.world_size:
            raise UpdateError(
                f"The engine has {info['tp_size']} ranks, which do not fit from rank_offset "
                f"{body.rank_offset} into a world_size of {body.world_size}."
            )
        if body.backend == "nccl" and info["execution"]["device"] == "cpu":
            raise UpdateError("The engine runs on a CPU, so the backend must be gloo, and not nccl.")
        if old := self._by_name.get(body.group_name):
            await old.leave()
        group = TrainerGroup(body, self._timeout)
        self._by_name[group.name] = group
        await group.join([f"cuda:{rank}" if group.is_on_gpu else "cpu" for rank in range(info["tp_size"])])

    async def break_off(self, name: object) -> None:
        """Leave the group in which a trainer is broadcasting, or all groups if `name` is none of them."""
        named = self._by_name.get(name) if isinstance(name, str) else None
        for group in [named] if named else list(self._by_name.values()):
            await group.leave()
