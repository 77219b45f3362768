"""Charts the rates that `benchmarks.server --save` wrote for several servers. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {
    "batch": "A batch like GSM8K",
    "single": "One request",
    "rollouts": "RL rollouts",
    "documents": "Long documents (prompt tokens)",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server_plot", description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("rates", type=Path, nargs="+", help="each file's name, less .json, labels its server")
    arguments = parser.parse_args()
    servers = {path.name.removesuffix(".json"): json.loads(path.read_text()) for path in arguments.rates}
    loads = [load for load in TITLES if all(load in rates for rates in servers.values())]
    if not loads:
        parser.error("the files have no load in common")
    figure, panels = plt.subplots(
        1, len(loads), figsize=(11, 1 + len(servers) / 2), layout="constrained", sharey=True, squeeze=False
    )
    for panel, load in zip(panels[0], loads, strict=True):
        colors = ["tab:blue"] + ["darkgray"] * (len(servers) - 1)
        bars = panel.barh(list(servers), [rates[load] for rates in servers.values()], color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(TITLES[load], fontsize=10, loc="left")
        panel.set_xticks([])
        panel.margins(x=0.35)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Tokens/s", fontsize=10)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
