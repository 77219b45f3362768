"""The servers that the tests share, under online quantization: Qwen3-MoE, and Granite-MoE on two ranks."""

from contextlib import contextmanager
from functools import cache

import httpx
import pytest

from nibbleflow import EngineClient
from nibbleflow.client.launch import EngineProcess
from tests.support.driver import Driver
from tests.support.models import all_tensors

ADMIN_KEY = "an admin's key"
FLAGS = ["--quantization=nvfp4_online", "--max-total-tokens=8192", "--max-running-requests=16"]


class Served:
    """A server, with the tensors of its model's two seeds and the checksums that they must give."""

    def __init__(self, process, client, http, family, device, tiny, offline):
        self.process = process
        self.client = client
        self.http = http
        self.device = device
        self.folder = lambda seed: tiny(family, seed)
        self.tensors = lambda seed: all_tensors(tiny(family, seed))
        self.packed = lambda seed: all_tensors(offline(family, seed))
        self.checksum = cache(lambda seed: self.cold_checksum(offline(family, seed)))

    def cold_checksum(self, folder, **options):
        with Driver(folder, self.device, tp_size=self.client.model_info()["tp_size"], **options) as driver:
            return driver.checksum()

    def reset(self):
        """Serve the seed 0, under the version "old"."""
        self.client.resume()
        self.client.reload(self.folder(0), "old")
        return self

    def holds(self, seed, version):
        return (self.client.checksum(), self.client.model_info()["weight_version"]) == (
            self.checksum(seed),
            version,
        )


@pytest.fixture(scope="session")
def serve(tiny, offline):
    @contextmanager
    def start(family, device, *flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            process = EngineProcess(tiny(family), device, [*FLAGS, f"--admin-api-key={ADMIN_KEY}", *flags])
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        with (
            process,
            EngineClient(process.url, ADMIN_KEY) as client,
            httpx.Client(base_url=process.url, headers=headers, timeout=120, trust_env=False) as http,
        ):
            process.wait_until_ready()
            yield Served(process, client, http, family, device, tiny, offline)

    return start


@pytest.fixture(scope="package")
def moe_server(serve, device):
    with serve("qwen3_moe", device, "--enable-memory-saver", "--enable-return-routed-experts") as served:
        yield served


@pytest.fixture(scope="package")
def two_rank_server(serve):
    with serve("granitemoe", "cpu", "--tp=2", "--enable-memory-saver") as served:
        yield served


@pytest.fixture
def moe(moe_server):
    return moe_server.reset()


@pytest.fixture
def two_ranks(two_rank_server):
    return two_rank_server.reset()
