from pathlib import Path


def test_a_bad_batch_is_skipped_by_every_rank(npu_script):
    result = npu_script(Path(__file__).with_name("skip.py"), nproc=2, skip_after=1)
    assert result.status == 0
    assert result.explanation.verdict == "ok"
    first, second = result.stdout.splitlines()
    assert first == second
