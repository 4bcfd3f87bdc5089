"""Compares the fused operators' schemas and derivatives with op-plugin's.

An operator that is not emulated at all raises when it is called, and so is not listed.
"""

import re

import torch
import yaml

from audit.checkouts import Comparison
from npu_async.ops import catalog
from npu_async.ops.kernel import ShapeOnly

# torch_npu builds these from a second operator, whose name begins with an underscore.
WRAPPERS = ("npu_moe_token_unpermute", "npu_moe_token_unpermute_with_routing_map")
# These results are dropout's seed, offset and count, which we keep among the kernel's arguments.
OF_DROPOUT = {4, 5, 6}
ONLY_METADATA = r"(?!\.(?:sym_size|size|scalar_type|dim)s?\()"


def is_current(versions):
    """Return whether an entry's range of torch's versions includes the newest."""
    return versions == "all_version" or "newest" in (versions or ())


def overload_of(schema):
    return schema.partition("(")[0]


def described(schema):
    """Return what a caller sees of a schema.

    torch_npu's generator turns several outputs that are passed in into one list, named `out`.
    """
    parsed = torch._C.parse_schema(schema)
    is_out = [each.kwarg_only and each.is_write for each in parsed.arguments]
    arguments = [
        (each.name, str(each.real_type), each.default_value, each.kwarg_only, each.is_write)
        for each, out in zip(parsed.arguments, is_out, strict=True)
        if not out
    ]
    return arguments, any(is_out), [str(result.type) for result in parsed.returns]


def difference(ours, theirs):
    """Return in a few words how two schemas differ, or None if they do not."""
    (own, *own_results), (other, *other_results) = described(ours), described(theirs)
    if names := {each[0] for each in own + other if (each in own) != (each in other)}:
        return f"its schema differs in {', '.join(sorted(names))}"
    if own != other:
        return "its arguments are in another order"
    return "its results differ" if own_results != other_results else None


def compare_schemas(config, rows):
    listing = yaml.safe_load((config / "op_plugin_functions.yaml").read_text())
    names = {row.name for row in rows.values()}
    theirs = {
        overload_of(entry["func"]): entry["func"]
        for section in ("custom", "autograd")
        for entry in listing.get(section) or ()
        if is_current(entry.get("op_api")) or is_current(entry.get("acl_op"))
        if overload_of(entry["func"]).partition(".")[0] in names
    }
    uncovered = dict.fromkeys(theirs.keys() - rows.keys(), "this overload is missing")
    for overload, row in rows.items():
        if overload not in theirs:
            uncovered[overload] = "upstream has no such overload"
        elif why := difference(row.schema, theirs[overload]):
            uncovered[overload] = why
    return Comparison("Fused operators' schemas", len(theirs), uncovered)


def tensor_arguments(schema):
    arguments = torch._C.parse_schema(schema).arguments
    return [each.name for each in arguments if "Tensor" in str(each.type)]


def kept_by_us(row):
    """Return the names of the arguments, and the indices of the results, that a backward holds."""
    derivative = row.derivative
    arguments = {name: torch.empty(1) for name in tensor_arguments(row.schema)}
    results = [torch.empty(1) for _ in torch._C.parse_schema(row.schema).returns]
    saved = arguments | (derivative.saved(arguments, results) if derivative.saved else {})
    held = {id(value) for value in saved.values() if not isinstance(value, ShapeOnly)}
    names = {name for name, tensor in arguments.items() if id(tensor) in held}
    indices = {index for index, tensor in enumerate(results) if id(tensor) in held}
    return names | indices | set(derivative.keeps)


def kept_by_them(schema, formulas):
    text = " ".join(formulas)
    names = {
        name for name in tensor_arguments(schema) if re.search(rf"\b{name}\b{ONLY_METADATA}", text)
    }
    return names | {int(index or 0) for index in re.findall(r"\bresult(\d*)\b", text)}


def difference_of_derivative(row, entry):
    """Return in a few words how a derivative differs from upstream's, or None if it does not."""
    if entry is None or row.derivative is None:
        if entry is row.derivative:
            return None
        return "upstream has none" if entry is None else "upstream has one"
    formulas = {
        names: formula
        for names, formula in entry.items()
        if names not in ("name", "version", "output_differentiability")
        and formula != "non_differentiable"
    }
    inputs = {name.strip() for names in formulas for name in names.split(",")}
    if inputs != set(row.derivative.inputs.split()) & set(tensor_arguments(row.schema)):
        return "other inputs get a gradient"
    if row.name in WRAPPERS:
        return None
    flags = entry.get("output_differentiability", [True])
    if tuple(index for index, flag in enumerate(flags) if flag) != row.derivative.outputs:
        return "other results take a gradient"
    odd = kept_by_us(row) ^ kept_by_them(row.schema, formulas.values())
    if row.name.startswith("npu_fusion_attention"):
        odd -= OF_DROPOUT
    if odd:
        return f"only one side keeps {', '.join(sorted(map(str, odd)))}"
    return None


def compare_derivatives(config, rows):
    listing = yaml.safe_load((config / "derivatives.yaml").read_text())["backward"]
    theirs = {overload_of(each["name"]): each for each in listing if is_current(each["version"])}
    entries = {name: theirs.get(f"_{name}" if name in WRAPPERS else name) for name in rows}
    found = {name: difference_of_derivative(rows[name], entry) for name, entry in entries.items()}
    compared = sum(entry is not None for entry in entries.values())
    uncovered = {name: why for name, why in found.items() if why}
    return Comparison("Fused operators' derivatives", compared, uncovered)


def compare(checkouts):
    config = checkouts.of("Ascend/op-plugin") / "op_plugin/config"
    rows = {row.overload: row for row in catalog.operators() if row.library == "npu"}
    yield compare_schemas(config, rows)
    yield compare_derivatives(config, rows)
