import pytest

import npu_async as npu

SCENARIO = """# déjà vu
[[fault]]
kind = "uce"
rank = 1
step = 3
target = "param"

[[fault]]
kind = "link"
rank = 0
peer = 2
at = 1.5
seconds = 10

[[fault]]
kind = "slow-link"
rank = 3
factor = 4
"""
FAULTS = [
    npu.Fault("uce", rank=1, step=3, target="param"),
    npu.Fault("link", rank=0, peer=2, at=1.5, seconds=10),
    npu.Fault("slow-link", rank=3, factor=4),
]


def test_specs_and_objects_are_the_same_thing():
    specs = [
        "uce:rank=1,step=3,target=param",
        "link:rank=0,peer=2,at=1.5,seconds=10",
        "slow-link:rank=3,factor=4",
    ]
    assert list(map(npu.Fault.parse, specs)) == FAULTS
    assert list(map(str, FAULTS)) == specs
    assert npu.Fault.parse(" uce: target = param, rank=1 ,step=3, ") == FAULTS[0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "unknown kind ''; choose from uce, ecc"),
        ("UCE:rank=1,op=1", "did you mean 'uce'"),
        ("uce", "say where, with rank=R"),
        ("uce:rank=1", "exactly one of op, collective, step, forward, at, call; got none"),
        ("uce:rank=1,op=1,step=2", "got op and step"),
        ("uce:rank=1,stepp=2", "unknown key 'stepp'; did you mean 'step'"),
        ("uce:rank=1,op", "expected key=value, not 'op'"),
        ("uce:rank=1,rank=2,op=1", "rank is given twice"),
        ("uce:rank=one,op=1", "rank must be a whole number from 0 to 16383, not 'one'"),
        ("uce:rank=1,op=0", "op must be a whole number from 1, not 0"),
        ("uce:rank=1,at=nan", "at must be 0 to"),
        ("uce:rank=1,op=1,target=weights", "unknown target 'weights'"),
        ("uce:rank=1,call=stop", "unknown call 'stop'"),
        ("kill:rank=1,op=1,target=param", "target does not apply to kill"),
        ("delay:rank=1,op=1", "with seconds=S"),
        ("link:rank=1,peer=1,op=1", "two ends"),
        ("slow:rank=1", "with factor=F"),
        ("slow:rank=1,factor=0.5", "factor must be a number from 1 to 1000000, not 0.5"),
        ("slow:rank=1,factor=nan", "factor must be a number from 1"),
        ("slow-link:rank=1,factor=twice", "factor must be a number from 1"),
        ("slow:rank=1,peer=2,factor=2", "peer does not apply to slow"),
        ("slow:rank=1,factor=2,op=1,at=1", "got op and at"),
        ("slow:rank=1,factor=2,op=1,landing=0/late", "a landing does not apply to slow"),
        ("hang:rank=1,op=1,factor=2", "factor does not apply to hang"),
        ("bitflip:rank=1,op=1,target=temp", "would change nothing"),
        ("uce:" + "x" * 1000, "at most 1000 characters"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(npu.InputError, match=message):
        npu.Fault.parse(spec)


@pytest.mark.parametrize(
    "data",
    [
        SCENARIO.encode(),
        SCENARIO.encode("utf-8-sig"),
        SCENARIO.encode("utf-16"),
        SCENARIO.encode("cp1252"),
        SCENARIO.replace("\n", "\r\n").encode("utf-8-sig"),
        SCENARIO.replace("\n", " \n\n").encode(),
        SCENARIO.rstrip().encode(),
    ],
)
def test_a_scenario_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "s.toml").write_bytes(data)
    assert npu.load_scenario(tmp_path / "s.toml") == FAULTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCENARIO.replace("peer", "pear"), r"s.toml:8: fault 2: unknown key 'pear'"),
        (SCENARIO.replace("rank = 1", 'rank = "1"'), r"s.toml:2: fault 1: rank must be a whole"),
        (SCENARIO.replace("rank = 1", "rank = true"), r"s.toml:2: fault 1: rank must be a whole"),
        (SCENARIO.replace('kind = "uce"', "kind = []"), r"s.toml:2: fault 1: unknown kind"),
        (SCENARIO.replace('kind = "uce"', ""), r"s.toml:2: fault 1: say what"),
        (SCENARIO.replace('"uce"', "uce"), r"s.toml: not valid TOML: .*line 3"),
        (SCENARIO.replace("[[fault]]", "[[faults]]"), "unknown key 'faults'"),
        ("[fault]\nkind = 'uce'", "with double brackets"),
        ("", "one or more"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a" + ".a" * 100_000 + " = 1", "nested too deeply"),
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=range(12),
)
def test_a_bad_scenario_is_explained_with_its_place(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text, encoding="utf-8")
    with pytest.raises(npu.InputError, match=message):
        npu.load_scenario(tmp_path / "s.toml")


def test_a_missing_scenario_is_explained(tmp_path):
    with pytest.raises(npu.InputError, match=r"none\.toml: No such file"):
        npu.load_scenario(tmp_path / "none.toml")
