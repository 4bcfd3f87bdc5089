"""The guard on the host's memory, over copies of the kernel's files and with this very process."""

import psutil
import pytest

import npu_async as npu
from npu_async.dropin.launcher.host_memory import Host, MemoryGuard, own_limit

MIB, GIB = 1 << 20, 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def machine(total, available, swap=0):
    sizes = {"MemTotal": total, "MemAvailable": available, "SwapTotal": swap, "SwapFree": swap}
    return {"proc/meminfo": "\n".join(f"{name}: {size >> 10} kB" for name, size in sizes.items())}


def group_of_version_1(limit, usage, cache):
    return {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/jobs/mine\n0::/",
        "sys/fs/cgroup/memory/jobs/mine/memory.limit_in_bytes": 1 << 62,
        "sys/fs/cgroup/memory/jobs/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/jobs/memory.usage_in_bytes": usage,
        "sys/fs/cgroup/memory/jobs/memory.stat": f"total_inactive_file {cache}",
    }


def group_of_version_2(limit, usage, cache):
    return {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": limit,
        "sys/fs/cgroup/memory.current": usage,
        "sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {cache}",
    }


def shortage_with(root, files):
    write(root, files)
    return MemoryGuard(lambda: [psutil.Process()], Host(root)).shortage()


@pytest.mark.parametrize("group", [group_of_version_1, group_of_version_2])
def test_a_full_control_group_ends_the_job_unless_cached_files_fill_it(tmp_path, group):
    roomy = machine(64 * GIB, 60 * GIB)
    said = shortage_with(tmp_path, roomy | group(200 * MIB, 190 * MIB, cache=0))
    assert "its control group has only 10.00 MiB of 200.00 MiB left" in said
    assert shortage_with(tmp_path, roomy | group(200 * MIB, 200 * MIB, cache=100 * MIB)) is None


def test_a_full_machine_ends_the_job_unless_it_has_swap(tmp_path):
    assert "this machine has only" in shortage_with(tmp_path, machine(200 * MIB, 10 * MIB))
    assert shortage_with(tmp_path, machine(200 * MIB, 10 * MIB, swap=100 * MIB)) is None


def test_a_small_job_is_not_ended_for_the_memory_of_strangers(tmp_path):
    write(tmp_path, machine(64 * GIB, 10 * MIB))
    with psutil.Popen(["sleep", "60"]) as small:
        said = MemoryGuard(lambda: [small], Host(tmp_path)).shortage()
        small.kill()
    assert said is None


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("NPU_ASYNC_HOST_MEMORY", "1.5GiB")
    assert own_limit() == 1536 * MIB
    monkeypatch.setenv("NPU_ASYNC_HOST_MEMORY", "8")
    with pytest.raises(npu.InputError, match="a size such as 512M or 8G, not '8'"):
        own_limit()
