"""How a job and a peer show each other that they have the same secret, without sending it.

1. The peer sends the greeting and a random challenge, and the job answers with the same.
2. The peer sends its proof. It goes first, so a stranger gets nothing to test guesses against.
3. The job sends its own proof, or the refusal.
"""

import hmac
import os
import socket
from typing import Literal

from npu_async.errors import InputError

SECRET = "NPU_ASYNC_SECRET"
GREETING = b"npu_async job 6\n"  # the number is the protocol's version
PROOF_BYTES = 32
REFUSAL = bytes(PROOF_BYTES)
_CHALLENGE_BYTES = 32
OPENING_BYTES = len(GREETING) + _CHALLENGE_BYTES
_MIN_SECRET_LENGTH = 16


def network_secret() -> bytes:
    """Return the secret from the environment, or raise InputError if it is too short."""
    secret = os.environ.get(SECRET, "")
    if len(secret) < _MIN_SECRET_LENGTH:
        raise InputError(
            f"a job on several nodes needs the same secret in {SECRET} on each, of "
            f"{_MIN_SECRET_LENGTH} characters or more; `openssl rand -hex 16` makes one"
        )
    return os.fsencode(secret)


def secret_for(family: socket.AddressFamily) -> bytes:
    """Return a socket's secret. A Unix socket needs none, as only its user can open its folder."""
    return b"" if family == socket.AF_UNIX else network_secret()


def new_opening() -> bytes:
    """Return the greeting with a new random challenge."""
    return GREETING + os.urandom(_CHALLENGE_BYTES)


def proof(secret: bytes, side: Literal["peer", "job"], openings: bytes) -> bytes:
    """Sign the peer's opening and the job's. Naming the side keeps an echo from passing."""
    return hmac.digest(secret, side.encode() + openings, "sha256")
