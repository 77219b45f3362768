"""How each peer is started."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    """The spellings of one engine's command line."""

    title: str
    package: str
    module: str
    model_flag: str
    tp_flag: str
    quiet_flags: tuple[str, ...]  # or every request would be a line of the flow's log
    host_variable: str  # the address at which its processes meet

    def arguments(self, folder: str, name: str, port: int, tp_size: int, extra: list[str]) -> list[str]:
        """Return Python's arguments. The user's come before those that must hold, since the last wins."""
        return [
            *("-m", self.module),
            *self.quiet_flags,
            *extra,
            *(self.model_flag, folder),
            *("--served-model-name", name),
            *("--host", "127.0.0.1"),
            *("--port", str(port)),
            *(self.tp_flag, str(tp_size)),
        ]


PEERS = {
    "sglang": Peer(
        title="SGLang",
        package="sglang",
        module="sglang.launch_server",
        model_flag="--model-path",
        tp_flag="--tp-size",
        quiet_flags=("--log-level-http", "warning"),
        host_variable="SGLANG_HOST_IP",
    ),
    "vllm": Peer(
        title="vLLM",
        package="vllm",
        module="vllm.entrypoints.openai.api_server",
        model_flag="--model",
        tp_flag="--tensor-parallel-size",
        quiet_flags=("--disable-uvicorn-access-log",),
        host_variable="VLLM_HOST_IP",
    ),
}
