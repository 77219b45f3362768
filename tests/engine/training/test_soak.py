"""200 pushes under load, a quarter of them broken or killed: no request is lost, and memory stays flat."""

import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from nibbleflow import EngineClient, NibbleflowError
from tests.engine.training.conftest import ADMIN_KEY
from tests.engine.training.test_push import BROKEN
from tests.engine.weights.test_reload_traffic import Judge
from tests.support.driver import random_tokens
from tests.support.models import all_tensors
from tests.support.trainer import Trainer

pytestmark = pytest.mark.xdist_group("training")
PROMPTS = [random_tokens(18 + index, index) for index in range(4)]
WAYS = ("stream", "shared", "group")


def die_while_pushing(url, folder, way, peers):
    """Send most of a model, and be killed. This runs in a process of its own."""
    pairs = list(all_tensors(folder).items())

    def tensors():
        yield from pairs[:30]
        os.kill(os.getpid(), signal.SIGKILL)

    if way != "group":
        EngineClient(url, ADMIN_KEY).push(tensors(), "killed", transport=way)
    http = httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {ADMIN_KEY}"}, timeout=120, trust_env=False
    )
    trainer = Trainer(http, peers, "mortal")
    trainer.post("/begin_weight_update")
    trainer.send(pairs[:20])
    trainer.announce(pairs[20:])
    trainer.broadcast([tensor for _, tensor in pairs[20:30]])
    os.kill(os.getpid(), signal.SIGKILL)


def held(pid, device):
    """Return the host memory, GPU memory and open files of a server's front process and worker."""
    front = psutil.Process(pid)
    (worker,) = [child for child in front.children() if "nibbleflow.engine.worker" in child.cmdline()]
    gpu_bytes = 0
    if device == "cuda":
        import pynvml

        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        (gpu_bytes,) = [user.usedGpuMemory for user in users if user.pid == worker.pid]
    return front.memory_info().rss + worker.memory_info().rss, gpu_bytes, front.num_fds() + worker.num_fds()


def test_200_pushes_under_load(moe, peers, offline):
    judge = Judge(offline("qwen3_moe", 0), offline("qwen3_moe", 1))
    models = {"A": list(moe.tensors(0).items()), "B": list(moe.tensors(1).items())}
    moe.client.rename("A 0")
    rng = random.Random(0)
    stopping = threading.Event()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "nibbleflow.client.push"])

    def keep_asking(prompt):
        replies = []
        while not stopping.is_set():
            replies += moe.client.generate(
                [prompt], {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
            )
        return replies

    def push(way, pairs, version):
        if way != "group":
            moe.client.push(pairs, version, transport=way)
            return
        replies = [trainer.post("/begin_weight_update")]
        replies += [trainer.send(pairs[start : start + 30], weight_version=version) for start in (0, 30)]
        if not (reply := trainer.post("/end_weight_update")).is_success:
            raise NibbleflowError(reply.json()["message"])
        assert all(reply.is_success for reply in replies)

    served = "A 0"
    usage = {}
    with Trainer(moe.http, peers, "soak") as trainer, ThreadPoolExecutor(len(PROMPTS)) as clients:
        answers = [clients.submit(keep_asking, prompt) for prompt in PROMPTS]
        try:
            for step in range(200):
                name = rng.choice("AB")
                pairs = rng.sample(models[name], len(models[name]))
                way = WAYS[step % 3]
                if step % 4 != 3:
                    served = f"{name} {step}"
                    push(way, pairs, served)
                elif step % 8 == 3 and (way != "group" or step < 40):  # joining a group takes seconds
                    child = processes.Process(
                        target=die_while_pushing, args=(moe.process.url, moe.folder(1), way, peers)
                    )
                    child.start()
                    child.join()
                    assert child.exitcode == -signal.SIGKILL
                else:
                    cause, damage = rng.choice(list(BROKEN.items()))
                    with pytest.raises(NibbleflowError, match=cause):
                        push(way, damage(pairs), "broken")
                assert moe.client.model_info()["weight_version"] == served
                if step in (62, 197):
                    usage[step] = held(moe.process.pid, moe.device)
        finally:
            stopping.set()

    assert moe.holds("AB".index(served[0]), served)
    versions = set()
    for prompt, future in zip(PROMPTS, answers, strict=True):
        for reply in future.result():
            version = reply["meta_info"]["weight_version"]
            versions.add(version)
            assert len(reply["output_ids"]) == 3
            assert judge.error(version[0], tuple(prompt), tuple(reply["output_ids"])) < (
                1e-4 if moe.device == "cpu" else 0.5
            )
    assert len(versions) > 100
    host_growth, gpu_growth, file_growth = (late - early for early, late in zip(*usage.values(), strict=True))
    assert host_growth < 30 << 20 and gpu_growth < 30 << 20 and file_growth < 10
