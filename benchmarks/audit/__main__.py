"""Lists what upstream has and the emulator's tables do not cover.

    python benchmarks/audit FOLDER [PART ...]

It reads the checkouts in FOLDER as text, and runs none of their code. It exits with 1 if anything
is uncovered, and with 2 if a part could not be compared.
"""

import argparse
import importlib
import pkgutil
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this folder is imported as a package

from audit import parts
from audit.checkouts import Checkouts, MissingCheckout

PARTS = [module.name for module in pkgutil.iter_modules(parts.__path__)]


def report(comparison):
    """Print a comparison, and return the exit status that it calls for."""
    if not comparison.compared:
        print(f"{comparison.subject}: not compared, as upstream no longer has it where it was")
        return 2
    uncovered = comparison.uncovered
    print(f"{comparison.subject}: {comparison.compared} compared, {len(uncovered)} uncovered")
    for name, why in sorted(uncovered.items()):
        print(f"  {name}: {why}")
    return 1 if uncovered else 0


def audit(part, checkouts):
    """Run one part of the audit, and return the exit status that it calls for."""
    try:
        comparisons = list(importlib.import_module(f"audit.parts.{part}").compare(checkouts))
    except (MissingCheckout, FileNotFoundError) as error:
        print(f"{part}: not compared: {error}")
        return 2
    except Exception:  # A release may write its lists in a new way, and the other parts still run.
        traceback.print_exc()
        print(f"{part}: not compared: it could not read upstream's files")
        return 2
    return max(report(comparison) for comparison in comparisons)


def main(words=None):
    parser = argparse.ArgumentParser(prog="audit", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds pytorch, op-plugin and the others")
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    checkouts = Checkouts(arguments.folder)
    return max(audit(part, checkouts) for part in arguments.parts or PARTS)


if __name__ == "__main__":
    sys.exit(main())
