"""A job that listens admits only a peer that has its secret."""

import contextlib
import os
import socket

import pytest
from jobs import replayed, start_forked
from support import command

import npu_async as npu
from npu_async.dropin.job import handshake, wire
from npu_async.dropin.job.connection import Address, Connection, ask_job, framed

pytestmark = pytest.mark.slow
MALFORMED = [
    b"\xff" * 5,
    framed({"not": "a message"}),
    framed(["Hello", "a rank"]),
    framed(wire.Report(10**15, [], [wire.Usage([])])),
    framed(wire.EndJob("a stranger says so")),
    framed(wire.Note(-5, "no such rank")),
    framed(wire.Get("ab")).replace(b"ab", b"\xff\xfe"),
    (100_000 << 8).to_bytes(5, "big") + b"\x91" * 100_000,
]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Give the address of a job, which must end well and log nothing that tests send it."""
    folder = tmp_path_factory.mktemp("secret")
    waits = "sh", "-c", 'echo $NPU_ASYNC_JOB; until [ -e "$0" ]; do sleep 0.05; done', folder / "go"
    with start_forked("--listen", "127.0.0.1:0", "--log", folder / "log", "--", *waits) as job:
        try:
            yield Address.parse(job.stdout.readline().strip())
        finally:
            (folder / "go").touch()
        _, err = job.communicate()
    assert job.returncode == 0, err
    log = replayed(folder / "log")
    assert not log.find("notice", "run.abort")
    assert log[-1].t_ns < 10**12
    assert os.environ[handshake.SECRET] not in err + (folder / "log").read_text()


def greet(peer, opening):
    """Send the opening of a handshake, and return it with the job's own."""
    peer.sendall(opening)
    return opening + peer.recv(handshake.OPENING_BYTES, socket.MSG_WAITALL)


def test_a_wrong_secret_is_refused_and_named(address, monkeypatch):
    monkeypatch.setenv(handshake.SECRET, "not the secret of this job")
    with pytest.raises(npu.InputError, match="has another secret in NPU_ASYNC_SECRET"):
        ask_job(wire.Claim(1), bool, address)
    monkeypatch.undo()
    assert ask_job(wire.Claim(1), bool, address)  # so the refused claim had no effect


def test_a_proof_serves_only_once(address):
    opening = handshake.new_opening()
    with socket.create_connection(address) as first, socket.create_connection(address) as second:
        proof = handshake.proof(handshake.network_secret(), "peer", greet(first, opening))
        greet(second, opening)
        for peer in (first, second):
            peer.sendall(proof)
        assert first.recv(handshake.PROOF_BYTES) != handshake.REFUSAL
        assert second.recv(handshake.PROOF_BYTES) == handshake.REFUSAL


def test_a_peer_without_the_secret_cannot_fill_the_jobs_memory(address):
    with socket.create_connection(address) as peer:
        greet(peer, handshake.new_opening())
        with pytest.raises(ConnectionError):
            peer.sendall(b"\xff" * (64 << 20))


@pytest.mark.parametrize("data", MALFORMED, ids=range(len(MALFORMED)))
def test_nonsense_from_an_admitted_peer_changes_nothing(address, data):
    with contextlib.closing(Connection(address)) as peer, contextlib.suppress(ConnectionError):
        peer._socket.sendall(data)
    assert ask_job(wire.Claim(100 + MALFORMED.index(data)), bool, address)


@pytest.mark.parametrize(("option", "secret"), [("--listen", ""), ("--join", "short")])
def test_a_missing_or_short_secret_is_bad_input(monkeypatch, option, secret):
    monkeypatch.setenv(handshake.SECRET, secret)
    done = command("run", option, "127.0.0.1:0", "--", "true")
    assert done.returncode == 2
    assert "needs the same secret in NPU_ASYNC_SECRET" in done.stderr
