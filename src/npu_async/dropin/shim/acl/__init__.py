"""CANN's Python module, as far as schedulers use it to find devices. It imports no torch."""

from typing import NoReturn

from acl import rt  # noqa: F401
from npu_async.dropin import environment
from npu_async.errors import NotEmulatedError


def get_soc_name() -> str:
    return environment.chip().name


def __getattr__(name: str) -> NoReturn:
    raise NotEmulatedError(f"acl.{name}", may_be_a_typo=True)
