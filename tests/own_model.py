"""The model that the manual shows how to write, taken from its page."""

from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
_names = {"__name__": __name__}
exec(PAGE.read_text().split("## Your own model")[1].split("```python")[1].split("```")[0], _names)
Laplace = _names["Laplace"]
