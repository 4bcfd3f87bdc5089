"""Logs as crashes, compressors and editors leave them."""

import gzip

import forked
import pytest
from support import ROOT

import npu_async as npu

LOG = ROOT / "tests/golden/uce_recovery.jsonl"
WHOLE = LOG.read_bytes()


def read(data, folder, name="run.jsonl"):
    (path := folder / name).write_bytes(data)
    return list(npu.read_log(path))


@pytest.mark.parametrize("count", [100, 20_000_000])
def test_padding_with_nuls_is_passed_over(tmp_path, count):
    assert read(WHOLE + bytes(count), tmp_path) == list(npu.read_log(LOG))
    with pytest.warns(UserWarning, match="cut short"):
        assert read(WHOLE[:-20] + bytes(count), tmp_path) == list(npu.read_log(LOG))[:-1]


def test_a_compressed_log_opens(tmp_path):
    packed = gzip.compress(WHOLE)
    assert read(packed, tmp_path, "run.jsonl.gz") == list(npu.read_log(LOG))
    assert npu.replay(tmp_path / "run.jsonl.gz").matches
    with pytest.warns(UserWarning, match="cut short"):
        assert 0 < len(read(packed[:-200], tmp_path)) < len(npu.read_log(LOG))
    with pytest.raises(npu.InputError, match=r"run\.jsonl"):
        read(packed[:20] + bytes(range(200)), tmp_path)


@pytest.mark.parametrize("number", ["1e400", "1" + "0" * 400])
@pytest.mark.parametrize("line", [0, 50, -1])
def test_a_number_out_of_range_is_refused_with_its_line(tmp_path, number, line):
    lines = WHOLE.decode().splitlines()
    lines[line] = lines[line].replace('"t_ns":', f'"t_ns":{number},"was_t_ns":')
    with pytest.raises(npu.InputError, match=rf"run\.jsonl:{line % len(lines) + 1}: "):
        read("\n".join(lines).encode(), tmp_path)


@pytest.mark.slow
def test_a_full_disk_is_said_in_one_line():
    done = forked.command("demo", "--ranks", 2, "--log", "/dev/full")
    assert done.returncode == 2
    assert done.stderr == "npu-async: /dev/full: No space left on device\n"
