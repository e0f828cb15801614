"""The classifiers: Gaussian, Student t and mixture."""
