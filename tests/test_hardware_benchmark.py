"""The comparison with hardware reads a launch script and its baseline, and judges the errors."""

import json

import pytest
from ci_scripts import CannotRunError, job_of, shorten_iteration, use_stand_ins
from hardware import Comparison, Memory, baseline_of, report_targets

SCRIPT = """
export TASK_QUEUE_ENABLE=2
python convert.py --load /data/weights
ARGS=(--pipeline-model-parallel-size 2 --micro-batch-size 1 --global-batch-size=64 --bf16)
rm -f {kept}
torchrun --nproc_per_node 4 --nnodes 1 $(dirname $0)/train.py ${{ARGS[@]}} --load /data/weights
"""


def test_a_script_gives_its_job_and_runs_no_tool(tmp_path):
    script, kept = tmp_path / "run.sh", tmp_path / "kept"
    kept.touch()
    script.write_text(SCRIPT.format(kept=kept))
    job = job_of(script, tmp_path)
    assert kept.exists()
    assert (job.program, job.ranks, job.variables) == ("train.py", 4, {"TASK_QUEUE_ENABLE": "2"})
    with pytest.raises(CannotRunError, match="give --vocab-size"):
        use_stand_ins(job, tmp_path, None, "")
    use_stand_ins(job, tmp_path, 5000, "")
    shorten_iteration(job)
    assert "--load" not in job.flags
    assert job.number("--vocab-size") == 4999
    assert job.number("--global-batch-size") == 8


def test_a_peak_is_judged_by_the_target_for_its_kind_of_model(tmp_path):
    (tmp_path / "baseline").mkdir()
    entries = [
        {"rank": rank, "allocated memory": 50, "max allocated memory": 100} for rank in (0, 1, 2)
    ]
    (tmp_path / "baseline/run.json").write_text(json.dumps({"memo info": entries}))
    hardware = baseline_of(tmp_path / "model/run.sh", tmp_path)
    emulated = hardware | {2: Memory(at_rest=50, peak=88)}

    def meets_targets(is_moe):
        return report_targets([Comparison("run", is_moe, hardware, emulated, cost=None)])

    assert meets_targets(is_moe=True)
    assert not meets_targets(is_moe=False)
