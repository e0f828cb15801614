"""Pictures of classifiers and of how well they do. Needs the `plot` extra.

Every function draws on `ax`, or on a new figure if that is None, and returns the axes. Classes and
methods differ in marker as well as in colour, and the colours suit colour-blind readers.
"""

from gdajax._base.checks import require

require("matplotlib", "plot")

from gdajax.plot._curves import learning_curves  # noqa: E402
from gdajax.plot._fisher import projection  # noqa: E402
from gdajax.plot._performance import reliability, tuning  # noqa: E402
from gdajax.plot._regions import boundaries, decision_regions, ellipses  # noqa: E402
from gdajax.plot._style import colour, marker  # noqa: E402

__all__ = [
    "boundaries",
    "colour",
    "decision_regions",
    "ellipses",
    "learning_curves",
    "marker",
    "projection",
    "reliability",
    "tuning",
]
