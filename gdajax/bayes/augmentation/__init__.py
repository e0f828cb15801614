"""Gibbs sampling by data augmentation: draw what the rows leave unknown, then the parameters."""
