"""Data and accuracy experiments, which the tests bound and the benchmarks report."""
