"""From rows to `Stats`, and from `Stats` to a Gaussian classifier."""
