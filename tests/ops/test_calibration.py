"""A user's profile scales the times of each family of kernels, and a bad one is refused."""

import codecs
import csv
import io

import pytest

from npu_async.errors import InputError
from npu_async.ops.calibration import calibrate
from npu_async.settings.chips import find_chip
from npu_async.settings.rates import factor_of

CHIP = find_chip("Ascend910B3")
HEADER = [
    *("Step Id", "Name", "Type", "Duration(us)", "Input Shapes", "Input Data Types"),
    *("Input Formats", "Output Shapes", "Output Data Types"),
]
QUERY, STATISTIC = "2,8192,1024", "2,8,8192,8"


def row(kind, microseconds, inputs, outputs, dtypes=None, formats="ND"):
    dtypes = dtypes or ";".join(["DT_BF16"] * len(inputs.split(";")))
    return [
        1,
        "a kernel",
        kind,
        microseconds,
        f'"{inputs}"',
        dtypes,
        formats,
        f'"{outputs}"',
        dtypes,
    ]


def matmul(microseconds=4000, **options):
    return row("MatMulV3", microseconds, "8192,4096;6144,4096", "8192,6144", **options)


def attention(mask, microseconds=3000):
    inputs, outputs = f"{QUERY};{QUERY};{QUERY};;{mask}", f"{STATISTIC};{STATISTIC};;{QUERY}"
    dtypes = "DT_BF16;DT_BF16;DT_BF16;DT_UNDEFINED;BOOL"
    return row("FlashAttentionScore", microseconds, inputs, outputs, dtypes)


ROWS = [
    matmul(),
    attention("2048,2048"),
    row("GroupedMatmul", 900, "8192,2048;8,2048,1024", "8192,1024"),
    row("Add", 200, "8192,4096;8192,4096", "8192,4096"),
    [1, "a collective", "hcom_allReduce_", 900, *["N/A"] * 5],
]


def text_of(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def calibrated(tmp_path):
    def calibrate_from(content):
        path = tmp_path / "kernel_details.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {fit.family: fit for fit in calibrate(path, CHIP)}

    return calibrate_from


def test_each_family_follows_its_own_kernels_but_not_an_outlier(calibrated):
    before = calibrated(text_of(ROWS))
    assert set(before) == {"matmul", "grouped matmul", "attention", "vector"}
    after = calibrated(text_of([matmul(8000), matmul(8000), matmul(500_000), *ROWS[1:]]))
    assert after["matmul"].factor == pytest.approx(2 * before["matmul"].factor, rel=0.001)
    assert after["matmul"].kernels == 3
    assert after | {"matmul": before["matmul"]} == before


def test_grouped_matmuls_go_by_the_others_if_the_profile_has_none(calibrated):
    [fit] = calibrated(text_of([matmul()])).values()
    assert factor_of("grouped matmul", [fit]) == fit.factor > 2
    assert factor_of("attention", [fit]) == 1


def test_a_kernel_whose_work_the_shapes_do_not_tell_is_left_out(calibrated):
    unknown = [attention("8192,8192"), matmul(formats="FRACTAL_NZ;FRACTAL_NZ")]
    assert calibrated(text_of(ROWS + unknown)) == calibrated(text_of(ROWS))
    causal, whole = (calibrated(text_of([attention(mask)])) for mask in ("2048,2048", ""))
    assert causal["attention"].factor == pytest.approx(2 * whole["attention"].factor, rel=0.1)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + text_of(ROWS, lineterminator="\r\n").encode(),
        text_of(ROWS, delimiter=";"),
        text_of(ROWS, delimiter="\t"),
        f"第一步\n\n{text_of(ROWS)},,,\n\n".encode("gbk"),
    ],
    ids=["a BOM and CRLF", "semicolons", "tabs", "a title in GBK and empty rows"],
)
def test_a_file_that_a_spreadsheet_has_saved_reads_the_same(calibrated, content):
    assert calibrated(content) == calibrated(text_of(ROWS))


BAD_FILES = {
    "no columns 'Type' and 'Duration(us)'": "",
    "not text in UTF-8": text_of(ROWS).encode("utf-16"),
    "ProfilerLevel.Level1": text_of([cells[:4] for cells in ROWS], HEADER[:4]),
    "line 3 has 4 cells": text_of([matmul(), matmul()[:4]]),
    "line 2 has the duration '4000,5'": text_of([matmul("4000,5")], delimiter=";"),
    "line 2 has the duration 'nan'": text_of([matmul("nan")]),
    "line 2 has the shape '8192x4096'": text_of([row("Add", 9, "8192x4096", "8192x4096")]),
    "no matmul, attention or vector kernel": text_of(ROWS[-1:]),
    "check --chip": text_of([matmul(4)]),
}


@pytest.mark.parametrize("complaint", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(calibrated, complaint):
    with pytest.raises(InputError) as raised:
        calibrated(BAD_FILES[complaint])
    assert complaint in str(raised.value)
    assert "kernel_details.csv" in str(raised.value)


def test_a_folder_or_a_huge_file_is_refused_unread(tmp_path):
    with pytest.raises(InputError, match="is not a file"):
        calibrate(tmp_path, CHIP)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="over 512 MiB"):
        calibrate(tmp_path / "huge.csv", CHIP)
