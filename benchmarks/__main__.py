"""Print the table: all of it, or the groups of rows that are named."""

import importlib
import logging
import sys

GROUPS = ["paths", "effective", "latent", "calls", "scaling", "startup", "readers", "slow"]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"No such group: {', '.join(unknown)}. The groups are {', '.join(GROUPS)}.")
    modules = [importlib.import_module(f"benchmarks.{name}") for name in sys.argv[1:] or GROUPS]
    logging.getLogger("pymc").setLevel(logging.ERROR)
    print("| Measured | Ratio | To |\n|---|--:|---|")
    for module in modules:
        for label, ratio, peer in module.rows():
            shown = (
                f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2g}" if ratio < 1 else f"{ratio:.3g}"
            )
            print(f"| {label} | {shown} | {peer} |", flush=True)
