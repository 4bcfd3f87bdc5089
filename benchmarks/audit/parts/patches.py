"""Compares our table of patches with all that torch_npu changes in torch and other packages."""

import json
from fnmatch import fnmatchcase

from audit.checkouts import Comparison
from audit.left_out_patches import LEFT_OUT
from audit.patch_sites import sources_in
from npu_async.patches.table import TABLE

_TRANSFER = "contrib/transfer_to_npu.py"
# Each of these was read to its end. A new one may patch in a way that no pattern here finds.
_READ_STEPS = """
    _add_collect_env_methods _add_deterministic_patch _add_reductions_methods
    _add_serialization_methods _add_storage_methods _apply_dlpack_patch
    _apply_internal_replacements _apply_metadata_sanitizer_patch _apply_module_patch
    _apply_mstx_patch _apply_npu_format_patch _apply_npu_show_warning _apply_patches
    _apply_public_api_aliases _apply_sharded_grad_scaler_patch _apply_wrapped_functions _asd_patch
    _patch_flex_attention_device _register_npu_flex_attention_autocast add_dynamo_methods
    add_optim_method add_perf_dump_patch apply_asd_patch apply_deprecated_api_warning_patch
    apply_distributed_methods_patch apply_dynamo_methods_patch apply_flex_attention_patch
    apply_metadata_sanitizer_patch apply_monkey_patches apply_mstx_patch apply_npu_format_patch
    apply_npu_internal_format_repr_patch apply_npu_show_warning_patch apply_perf_dump_patch
    apply_torch_api_patches
""".split()


def short_name(target):
    """Return a target from its class on, if it has one, since a class has several paths."""
    parts = target.replace(":", ".").split(".")
    for index, part in enumerate(parts[:-1]):
        is_a_class = part != "_C" and part.lstrip("_")[:1].isupper()
        if is_a_class or parts[index + 1] == "__init__":
            return ".".join(parts[index:])
    return ".".join(parts)


def _emulated():
    """Return the short names of all that the emulator changes because torch_npu does."""
    rows = [row for rows in TABLE.values() for row in rows if row.in_torch_npu]
    targets = (target for row in rows for target in f"{row.targets} {row.also_changes}".split())
    return set(map(short_name, targets))


def is_covered(target, emulated):
    """Return whether a row of the table has the target, or there is a reason to leave it out."""
    patterns = (pattern for row in LEFT_OUT for pattern in row.targets.split())
    return short_name(target) in emulated or any(
        fnmatchcase(target, pattern.replace(":", ".")) for pattern in patterns
    )


def _comparison(subject, places, covers):
    uncovered = {name: f"in {place}" for name, place in places.items() if not covers(name)}
    return Comparison(subject, len(places), uncovered)


def compare(checkouts):
    package = checkouts.of("Ascend/pytorch") / "torch_npu"
    sources, emulated = sources_in(package), _emulated()

    def is_wrapped_here(target):
        return is_covered(target, emulated)

    def is_assigned_here(target):
        """A row that ends in `*` adds names to an owner, but wraps none of them."""
        any_name = f"{target.rpartition('.')[0]}.*"
        return is_covered(target, emulated) or short_name(any_name) in emulated

    steps, changed, redirected = {}, {}, {}
    for path, source in sources.items():
        steps |= dict.fromkeys(source.registered_steps(), path)
        changed |= dict.fromkeys(source.assigned(), path)
        redirected |= dict.fromkeys(source.redirected(), path)
        if path == _TRANSFER or path.startswith("_init/patches/"):
            changed |= dict.fromkeys(source.listed(), path)
    yield _comparison("torch_npu's registered patches", steps, _READ_STEPS.__contains__)
    yield _comparison("what torch_npu assigns in other packages", changed, is_assigned_here)
    yield _comparison("what transfer_to_npu redirects", redirected, is_wrapped_here)

    config = package / "contrib/apis_config.json"
    libraries = json.loads(config.read_text()).values()
    exempt = {name: config.name for library in libraries for name in library["apis"]}
    yield _comparison("what transfer_to_npu exempts", exempt, is_wrapped_here)
