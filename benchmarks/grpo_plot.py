"""Plots the logs of `examples/grpo.py`, run with and without `fake_quantize`. It needs matplotlib."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PANELS = {"reward": "Reward: the share of right replies", "logprob_gap": "Gap in log-probability, per token"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grpo_plot", description=__doc__)
    parser.add_argument("with_rounding", type=Path, help="the folder of a run")
    parser.add_argument("without_rounding", type=Path, help="that of a run with --no-fake-quantize")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    runs = {"With fake_quantize": arguments.with_rounding, "Without": arguments.without_rounding}
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for label, folder in runs.items():
        log = np.genfromtxt(folder / "log.csv", delimiter=",", names=True)
        for panel, column in zip(panels, PANELS, strict=True):
            panel.plot(log["step"], log[column], label=label)
    for panel, title in zip(panels, PANELS.values(), strict=True):
        panel.set(title=title, xlabel="Step")
        panel.grid(alpha=0.3)
    panels[0].set_ylim(0, 1)
    panels[0].legend(loc="lower right")
    panels[1].set_yscale("log")
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
