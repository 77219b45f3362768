"""How clients reach a server, and how long they wait."""

import logging
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nibbleflow import EngineClient, NibbleflowError, UnreachableError
from nibbleflow.client import connection, engine_client, gpu_lock
from nibbleflow.client.connection import is_loopback
from nibbleflow.client.launch import EngineProcess
from tests.support.scripted import in_background
from tests.support.services import eventually, free_port


class OldEngine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"weight_version": "1"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def dead_proxy(monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


def test_loopback_is_reached_without_the_proxy(dead_proxy):
    with in_background(ThreadingHTTPServer(("127.0.0.1", 0), OldEngine)) as url:
        for host in ("127.0.0.1", "LocalHost", "0.0.0.0"):
            assert EngineClient(url.replace("127.0.0.1", host)).is_healthy()
    assert all(map(is_loopback, ["127.0.0.2", "::1", "::ffff:127.0.0.1", "localhost.", "a.localhost"]))
    assert not any(map(is_loopback, ["10.0.0.1", "notlocalhost", "localhost.example", "127.example"]))


@pytest.mark.slow
def test_an_engine_is_launched_and_reloaded_behind_a_proxy(dead_proxy, tiny):
    with EngineProcess(tiny(), "cpu") as process:
        assert process.wait_until_ready().reload(tiny(seed=1), "new").weight_version == "new"


def test_an_engine_that_would_ignore_the_expected_hash_is_not_reloaded():
    with (
        in_background(ThreadingHTTPServer(("127.0.0.1", 0), OldEngine)) as url,
        pytest.raises(NibbleflowError, match="cannot check a weight hash"),
    ):
        EngineClient(url).reload("/model", expected_weight_hash="0123")


def test_a_reloads_timeout_holds_against_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(engine_client, "REPLY_MARGIN_SECONDS", 0)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(UnreachableError, match="timed out"),
    ):
        EngineClient(f"http://127.0.0.1:{listener.getsockname()[1]}").reload("/model", timeout=0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_request_without_a_timeout_ends_when_nothing_is_acknowledged(monkeypatch):
    monkeypatch.setattr(connection, "OUT_OF_REACH_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UnreachableError):
        EngineClient(f"http://127.0.0.1:{listener.getsockname()[1]}").generate(["a" * 30_000_000], {})


def test_the_wait_for_the_gpu_keeps_saying_why(monkeypatch, tmp_path, caplog):
    def take_the_lock():
        with gpu_lock.gpu_lock():
            pass

    monkeypatch.setattr(logging.getLogger("nibbleflow"), "propagate", True)
    monkeypatch.setattr(gpu_lock, "REMINDER_SECONDS", 0.1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    caplog.set_level(logging.INFO, "nibbleflow")
    waiter = threading.Thread(target=take_the_lock)
    with gpu_lock.gpu_lock():
        waiter.start()
        eventually(lambda: caplog.text.count("Waiting for the GPU") > 1)
    waiter.join(30)
    assert not waiter.is_alive() and str(tmp_path) in caplog.text
