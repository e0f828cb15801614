"""`best`: the candidates, their held-out scores, and the blend of the winners."""

from gdajax.select.automatic.choice import Selection, best

__all__ = ["Selection", "best"]
