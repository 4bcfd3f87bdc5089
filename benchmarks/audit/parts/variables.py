"""Compares our table of variables with the source and guides of torch_npu, op-plugin and HCCL."""

import re

from audit.checkouts import Comparison
from npu_async.settings.variables.row import Use
from npu_async.settings.variables.table import rows_by_name

_NAME = r"[A-Z][A-Z0-9_]+"
_SOURCES = {".py", ".cpp", ".cc", ".h", ".hpp"}
# A name is taken for a variable's if it is quoted after one of these.
_READS = (
    r"environ(?:\.\w+)?\s*[(\[]",
    r"\b\w*(?:get_?env|GetEnv|_env|getCvar[A-Z]\w+|GetBoolTypeOption|[Tt]hresh)\s*\(\s*\{?",
    r"(?:env_name_\w+|_ENV|EnvVar|\bASCEND_WORK_PATH)\s*=",
)
_PATTERNS = (
    re.compile(rf"""(?:{"|".join(_READS)})\s*["']({_NAME})["']"""),
    re.compile(rf"""["']({_NAME})["']\s+(?:not\s+)?in\s+os\.environ"""),
    re.compile(r"(?<!define )REGISTER_OPTION_INIT_BY_ENV\((\w+)\)"),
)
_ALIASES = re.compile(r"vector<std::string> TORCH_\w+ =\s*\{([^}]*)\}")


def read_in(folder):
    """Return the variables that the code in a folder reads, each with a file that does so."""
    found = {}
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder.parent)
        if path.suffix in _SOURCES and "testing" not in inner.parts and path.is_file():
            text = path.read_text(errors="replace")
            names = [name.upper() for pattern in _PATTERNS for name in pattern.findall(text)]
            names += re.findall(_NAME, " ".join(_ALIASES.findall(text)))
            found = dict.fromkeys(names, inner) | found
    return found


def described_in(folder):
    """Return the variables that have a page in a guide, each with its page."""
    pages = (
        (re.search(rf"(?<![a-zA-Z_])({_NAME})$", page.stem), page) for page in folder.rglob("*.md")
    )
    return {match[1]: page.name for match, page in pages if match and "_" in match[1]}


def compare(checkouts):
    torch_npu, hccl = checkouts.of("Ascend/pytorch"), checkouts.of("cann/hccl")
    lists = {
        "torch_npu's source": read_in(torch_npu / "torch_npu"),
        "torch_npu's guide": described_in(torch_npu / "docs/zh/api/environment_variable"),
        "op-plugin's source": read_in(checkouts.of("Ascend/op-plugin") / "op_plugin"),
        "HCCL's source": read_in(hccl / "src"),
        "HCCL's guide": described_in(hccl / "docs/zh/user_guide/hccl_env"),
    }
    ours = rows_by_name(*Use)
    for subject, theirs in lists.items():
        missing = {name: f"in {where}" for name, where in theirs.items() if name not in ours}
        yield Comparison(f"variables in {subject}", len(theirs), missing)
