"""Draw the README's figure: the six kinds of Gaussian classifier on the sepals of Fisher's irises.

Run `python examples/figure.py [PATH]`, with the `plot` and `sklearn` extras installed.
"""

import io
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_iris

import gdajax as gda
from gdajax import plot

DEFAULT_PATH = Path(__file__).resolve().parents[1] / "docs" / "figures" / "six-kinds.png"
NAMES = {
    ("full", False): "QDA",
    ("diagonal", False): "Naive Bayes",
    ("spherical", False): "Spherical QDA",
    ("full", True): "LDA",
    ("diagonal", True): "Diagonal LDA",
    ("spherical", True): "Nearest centroid",
}


def six_kinds() -> Figure:
    iris = load_iris()
    x, y = iris.data[:, :2], iris.target
    view = {
        "limits": ((3.8, 8.4), (1.4, 4.7)),
        "class_names": iris.target_names,
        "feature_names": iris.feature_names[:2],
        "mass": 0.8,
        "legend": False,
    }
    figure, axes = plt.subplots(2, 3, figsize=(10, 6.2), layout="constrained")
    for ax, ((covariance, shared), name) in zip(axes.flat, NAMES.items(), strict=True):
        params = gda.fit(x, y, covariance=covariance, shared=shared)
        plot.decision_regions(params, x, y, ax=ax, **view)
        ax.set_title(f'covariance="{covariance}", shared={shared}', fontsize=9, family="monospace")
        ax.text(0.5, 1.11, name, transform=ax.transAxes, ha="center", weight="bold")
        ax.set_aspect("equal")
        ax.label_outer()
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


if __name__ == "__main__":
    picture = io.BytesIO()
    six_kinds().savefig(picture, format="png", dpi=100, bbox_inches="tight")
    # A palette makes the file a third of the size. Pillow comes with Matplotlib.
    small = Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    small.save(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_PATH, optimize=True)
