"""The command that runs the audit's parts, and what its exit status says."""

from pathlib import Path

import pytest
import support
from audit.__main__ import PARTS, main, report
from audit.checkouts import Checkouts, Comparison

FOLDER = Path(__file__).parents[2] / "benchmarks" / "audit"


def test_the_folder_runs_as_a_command_and_names_its_parts():
    finished = support.python(FOLDER, "--help")
    assert finished.returncode == 0
    assert "torch_ops" in finished.stdout


def test_a_checkout_goes_by_the_name_of_its_repository(tmp_path):
    (tmp_path / "op-plugin").mkdir()
    assert Checkouts(tmp_path).of("Ascend/op-plugin") == tmp_path / "op-plugin"


@pytest.mark.parametrize(
    ("compared", "uncovered", "status", "text"),
    [
        (3, {}, 0, "ops: 3 compared, 0 uncovered\n"),
        (3, {"b": "new", "a": "gone"}, 1, "ops: 3 compared, 2 uncovered\n  a: gone\n  b: new\n"),
        (0, {}, 2, "ops: not compared, as upstream no longer has it where it was\n"),
    ],
)
def test_only_a_list_that_was_found_and_is_covered_passes(
    compared, uncovered, status, text, capsys
):
    assert report(Comparison("ops", compared, uncovered)) == status
    assert capsys.readouterr().out == text


def test_each_part_says_which_checkout_it_lacks(tmp_path, capsys):
    assert main([str(tmp_path)]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(": not compared: ")[0] for line in lines] == PARTS
    assert all("should be a checkout of" in line for line in lines)


def test_a_list_in_a_new_form_is_not_taken_for_an_uncovered_name(tmp_path, capsys):
    listing = tmp_path / "pytorch/torch_npu/csrc/aten/npu_native_functions.yaml"
    listing.parent.mkdir(parents=True)
    listing.write_text("renamed: []")
    (tmp_path / "op-plugin").mkdir()
    assert main([str(tmp_path), "torch_ops"]) == 2
    printed = capsys.readouterr()
    assert printed.out == "torch_ops: not compared: it could not read upstream's files\n"
    assert "KeyError: 'supported'" in printed.err


def test_an_unknown_part_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path), "typo"])
    assert "there is no part typo" in capsys.readouterr().err
