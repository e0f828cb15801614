"""The chart of the grid."""

import numpy as np
from matplotlib.figure import Figure

SERIES = [("gain", "from device arrays", "#0072B2"), ("gain from NumPy", "from NumPy", "#E69F00")]


def draw_gains(table, path):
    """Bars for each cell of the grid's table."""
    cells = [dict(zip(table.columns, row, strict=True)) for row in table.rows if row[1]]
    figure = Figure(figsize=(8, 6), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(cells))
    for shift, (column, label, colour) in zip((-0.2, 0.2), SERIES, strict=True):
        gains = np.array([float(cell[column].strip("×").replace(",", "")) for cell in cells])
        bars = ax.barh(places + shift, gains - 1, 0.4, left=1, color=colour, label=label)
        ax.bar_label(bars, [cell[column] for cell in cells], padding=2, fontsize=7)
    ax.set_yticks(places, [f"{cell['work']}: {cell['shape']}" for cell in cells], fontsize=8)
    ax.set(xscale="log", xlabel="times as fast as scikit-learn's fastest solver", title=table.title)
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.margins(x=0.1, y=0.01)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
