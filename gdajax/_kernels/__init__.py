"""Blocked sums, products and small factorisations: the only code that knows about backends."""
