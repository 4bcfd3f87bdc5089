"""The question that torch's mixed precision asks of a device module."""

from npu_async.dropin.process.state import state


def amp_definitely_not_available() -> bool:
    return not state.device_count()
