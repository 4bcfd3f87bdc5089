"""`npu-smi info`, for the devices of the node that it runs on."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Address, Connection
from npu_async.dropin.machine import DRIVER_VERSION
from npu_async.errors import InputError

_ANSWER_SECONDS = 3.0  # a stopped process never answers
_WIDTHS = (27, 15, 52)


def _survey() -> list[wire.DeviceUse]:
    """Ask how the node's processes use their devices.

    The coordinator passes the question on to each process, and says how many will answer.
    """
    uses: list[wire.DeviceUse] = []
    with contextlib.closing(Connection(Address.of_job())) as job, contextlib.suppress(TimeoutError):
        for _ in range(job.ask(wire.AskUsage(environment.node()), int)):
            uses += job.answer(list[wire.DeviceUse], _ANSWER_SECONDS)
    return uses


def _health(uses: list[wire.DeviceUse]) -> str:
    return "Alarm" if any(use.has_failed for use in uses) else "OK"


def _row(*cells: str, widths: tuple[int, ...] = _WIDTHS) -> str:
    """Return a line of the table with these cells."""
    return (
        "|"
        + "|".join(f" {cell}".ljust(width) for cell, width in zip(cells, widths, strict=True))
        + "|"
    )


def _rule(line: str) -> str:
    """Return a line that separates rows, drawn with this character."""
    return "+" + "+".join(line * width for width in _WIDTHS) + "+"


def _overview(by_device: dict[int, list[wire.DeviceUse]]) -> Iterator[str]:
    """Yield the lines of a plain `npu-smi info`. Power and temperature are not emulated."""
    chip = environment.chip()
    yield _rule("-")
    title = f"npu-smi {DRIVER_VERSION:<24} Version: {DRIVER_VERSION}"
    yield _row(title, widths=(sum(_WIDTHS) + 2,))
    yield _rule("-")
    yield _row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")
    yield _row("Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)")
    yield _rule("=")
    for device, uses in by_device.items():
        name, used = chip.name.removeprefix("Ascend"), sum(use.reserved for use in uses) >> 20
        busy = max((use.utilization for use in uses), default=0)
        yield _row(f"{device:<5} {name}", _health(uses), f"{'NA':<11} {'NA':<17} 0    / 0")
        memory = f"{busy:<11} {'0    / 0':<17} {used:<5}/ {chip.total_memory >> 20}"
        yield _row("0", f"0000:{device + 1:02X}:00.0", memory)
        yield _rule("=")
    yield _row("NPU     Chip", "Process id", f"{'Process name':<25}| Process memory(MB)")
    yield _rule("=")
    for device, uses in by_device.items():
        for use in uses:
            yield _row(f"{device:<7} 0", str(use.pid), f"{use.name:<25}| {use.reserved >> 20}")
        if not uses:
            yield _row(f"No running processes found in NPU {device}", widths=(sum(_WIDTHS) + 2,))
        yield _rule("=")


def _details(device: int, uses: list[wire.DeviceUse]) -> dict[str, dict[str, object]]:
    """Return the fields of one device, by the value of `-t` that shows them."""
    chip = environment.chip()
    used = sum(use.reserved for use in uses)
    capacity = {"HBM Capacity(MB)": chip.total_memory >> 20}
    return {
        "board": {
            "NPU ID": device,
            "Chip Name": chip.name.removeprefix("Ascend"),
            "Software Version": DRIVER_VERSION,
            "Chip Count": 1,
        },
        "health": {"NPU ID": device, "Chip Count": 1, "Health": _health(uses)},
        "memory": {"NPU ID": device, "Chip Count": 1, **capacity},
        "usages": {
            "NPU ID": device,
            **capacity,
            "HBM Usage Rate(%)": 100 * used // chip.total_memory,
            "Aicore Usage Rate(%)": max((use.utilization for use in uses), default=0),
        },
    }


def main() -> None:
    count = environment.installed_devices()
    parser = argparse.ArgumentParser("npu-smi", description="Only these forms are emulated.")
    parser.add_argument("command", choices=["info"])
    parser.add_argument("-l", action="store_true", help="list the devices")
    parser.add_argument("-t", choices=list(_details(0, [])), help="what to show of one device")
    parser.add_argument("-i", type=int, choices=range(count), help="the device")
    parser.add_argument("-c", type=int, choices=[0], help="the chip")
    options = parser.parse_args()
    if options.t and options.i is None:
        parser.error("-t needs a device, with -i")
    try:
        uses = _survey()
    except InputError as error:
        sys.exit(f"npu-smi: {error}")
    by_device = {index: [use for use in uses if use.device == index] for index in range(count)}
    fields: list[tuple[str, object]] = []
    if options.t:
        fields += _details(options.i, by_device[options.i])[options.t].items()
    elif options.l:
        fields.append(("Total Count", count))
        for index in by_device:
            fields += [("NPU ID", index), ("Chip Count", 1)]
    lines = (f"\t{key:<31}: {value}" for key, value in fields) if fields else _overview(by_device)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
