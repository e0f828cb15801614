"""Rows spread over the four virtual devices."""

import re

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

ROWS = PartitionSpec("rows")


def spread(axis_type, *arrays):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    return mesh, jax.device_put(arrays, NamedSharding(mesh, ROWS))


def assert_rows_stay(program, most):
    """No collective carries an array of more than `most` elements."""
    collectives = re.findall(
        r"= (.*?) (all-\w+|collective-permute)(?:-start)?\(", program.as_text()
    )
    assert {name for _, name in collectives} == {"all-reduce"}
    for shapes, _ in collectives:
        for shape in re.findall(r"\[([\d,]+)\]", shapes):
            assert np.prod([int(size) for size in shape.split(",")]) <= most
