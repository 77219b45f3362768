"""A trainer that broadcasts weights as slime and miles do. It makes its group with SGLang's own function."""

import ast
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import torch
from torch import distributed

from tests.support.services import free_port


def sglang_group_maker(peers):
    """Take one function from SGLang's source, since its module imports most of SGLang."""
    tree = ast.parse((peers / "sglang/srt/utils/common.py").read_text())
    (function,) = [node for node in tree.body if getattr(node, "name", "") == "init_custom_process_group"]
    namespace = {"torch": SimpleNamespace(__version__="2.9")}  # it compares versions as text
    exec(ast.unparse(function), namespace)
    return namespace["init_custom_process_group"]


def in_buckets(tensors, size):
    """Divide named tensors into lists of `size`."""
    pairs = list(tensors.items())
    return [pairs[start : start + size] for start in range(0, len(pairs), size)]


def bucket_body(bucket, group_name, /, **fields):
    return {
        "names": [name for name, _ in bucket],
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
        "group_name": group_name,
        "flush_cache": False,
    } | fields


class Trainer:
    """Rank 0 of a group with one engine. Each call returns the engine's reply."""

    def __init__(self, http, peers, name="slime-pp_0", backend="gloo"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.http = http
        self.name = name
        self._calls = ThreadPoolExecutor(1)
        port = free_port()
        world_size = 1 + http.get("/server_info").json()["tp_size"]
        meeting = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        joining = self._post_later(
            "/init_weights_update_group",
            meeting | {"world_size": world_size, "group_name": name, "backend": backend},
        )
        self._group = sglang_group_maker(peers)(
            backend, f"tcp://127.0.0.1:{port}", timedelta(seconds=100), world_size, 0, group_name=name
        )
        joining.result().raise_for_status()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.post("/destroy_weights_update_group", json={"group_name": self.name})
        world = distributed.distributed_c10d._world  # torch's own way to leave needs a default group
        if world.pg_names.pop(self._group, None):  # or else the end of an engine's ranks has cleared all
            distributed.distributed_c10d._unregister_process_group(self.name)

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def send(self, bucket, **fields):
        """Announce a bucket and, without waiting for the reply, broadcast it. `fields` change the body."""
        reply = self.announce(bucket, **fields)
        # gloo has no FP8, and bytes are the same on the wire.
        tensors = [
            tensor.contiguous().view(-1).view(torch.uint8) if tensor.itemsize == 1 else tensor
            for _, tensor in bucket
        ]
        if fields.get("load_format"):
            tensors = [torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])]
        self.broadcast(tensors)
        return reply.result()

    def announce(self, bucket, **fields):
        return self._post_later("/update_weights_from_distributed", bucket_body(bucket, self.name, **fields))

    def broadcast(self, tensors):
        for work in [self._group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()

    def _post_later(self, route, body):
        return self._calls.submit(self.http.post, route, json=body)
