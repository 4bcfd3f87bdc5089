"""Finds which of torch's ops have a kernel in op-plugin or torch_npu, and what each one calls."""

import re

import yaml

from audit.cpp_source import Group, read_source, split, unqualified

# What op-plugin adds to an op's name to name its functions.
_ENDINGS = ("", "_out", "_symint", "_out_symint", "_common_nocheck")


def registered_kernels(torch_npu, op_plugin, version):
    """Return the overloads that have a kernel, each with the functions of CANN that it may call.

    `version` is torch's, such as `(2, 13)`.
    """
    own = _load(torch_npu / "torch_npu/csrc/aten/npu_native_functions.yaml")["supported"]
    kernels = {entry["func"] if isinstance(entry, dict) else entry: () for entry in own}
    listed = _load(op_plugin / "op_plugin/config/op_plugin_functions.yaml")
    entries = {}
    for entry in (*listed["official"], *listed.get("autograd", ())):
        if _covers(entry.get("op_api"), version) or _covers(entry.get("acl_op"), version):
            entries[entry["func"].partition("(")[0]] = entry
    by_hand = _calls_by_function(op_plugin / "op_plugin")
    for name, entry in entries.items():
        generated = entry.get("gen_opapi", {})
        generated = entries.get(generated.get("structured_inherit"), entry).get("gen_opapi", {})
        if "exec" in generated:
            calls = (generated["exec"].partition(",")[0].strip(),)
        else:
            base = name.partition(".")[0]
            functions = (f"{base}{ending}" for ending in _ENDINGS)
            calls = tuple(dict.fromkeys(c for f in functions for c in by_hand.get(f, ())))
        kernels[name] = calls if _covers(entry.get("op_api"), version) else ()
    return kernels


def _load(path):
    return yaml.load(
        path.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )


def _covers(versions, version):
    """Return whether `all_version`, a range as a list, or some versions in a text have this one."""
    if versions is None or versions == "all_version":
        return versions is not None
    found = [
        (int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)", str(versions))
    ]
    if isinstance(versions, list):
        return found[0] <= version and ("newest" in versions or version <= found[-1])
    return version in found


def _calls_by_function(folder):
    """Return, for each function, those of CANN that it or its helpers in the same file launch."""
    calls = {}
    for path in sorted(folder.glob("**/opapi/*.cpp")):
        functions = read_source(path).functions
        for name in functions:
            calls.setdefault(name, []).extend(_launched_by(name, functions, {name}))
    return calls


def _launched_by(name, functions, seen):
    for function in functions[name]:
        for callee, arguments in _calls_in(function.body):
            if callee.startswith("EXEC_NPU"):
                yield from (word for word in split(arguments, ",")[0] if word.startswith("aclnn"))
            elif callee in functions and callee not in seen:
                seen.add(callee)
                yield from _launched_by(callee, functions, seen)


def _calls_in(tokens):
    for before, token in zip((None, *tokens), tokens, strict=False):
        if isinstance(token, Group):
            if token.bracket == "(" and isinstance(before, str) and "acl_op" not in before:
                yield unqualified(before), token.tokens
            yield from _calls_in(token.tokens)
