"""Large fits and scores, and a million small data sets, on a GPU beside obvious JAX and PyTorch."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

import gdajax as gda
from benchmarks import obvious
from benchmarks.grid import CHECKED_ROWS, FAMILIES
from benchmarks.harness import Table, measure, ms, ratio, require_close
from benchmarks.studies import CLASSES, FEATURES, ROWS, obvious_labels, our_labels

LDA, QDA, NAIVE_BAYES = FAMILIES
# Rows to fit, rows to score, features, classes.
CASES = [
    (QDA, 10**7, 10**6, 64, 10),
    (QDA, 10**6, 10**5, 256, 100),
    (LDA, 10**7, 10**7, 64, 10),
    (LDA, 1_280_000, 10**5, 1024, 1000),
    (NAIVE_BAYES, 10**7, 10**7, 64, 10),
]
DOUBLE_CASES = [(QDA, 4 * 10**6, 10**6, 64, 10), (LDA, 4 * 10**6, 4 * 10**6, 64, 10)]
DATA_SETS, PEER_BATCHES = 10**6, 10
AGREEMENT = 5e-4
LARGEST_PEER_ARRAY = 3e10

timed = functools.partial(measure, budget=0.5)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def make_data(shape, d, k):
    """Data like the grid's, drawn on the device."""
    keys = jax.random.split(jax.random.key(0), 4)
    y, x = jax.random.randint(keys[0], shape, 0, k), jax.random.normal(keys[1], (*shape, d))
    scales = jax.random.uniform(keys[2], (k, d), minval=0.9, maxval=1.1)
    means = 2 * jax.random.normal(keys[3], (k, d)) / d**0.5
    return (x + 0.3 * jnp.roll(x, 1, -1)) * scales[y] + means[y], y


def exact(function):
    """Jitted with float32 products. JAX's default on a GPU is TF32, which keeps three digits."""
    return jax.jit(jax.default_matmul_precision("highest")(function))


def row(work, shape, timings, errors):
    plain, torch, ours = (timing.seconds for timing in timings)
    times = [ms(plain), ms(torch), ms(ours), ratio(plain, ours), ratio(torch, ours)]
    return [work, shape, *times, *errors, f"{timings[2].first - ours:.0f}"]


def large_rows(pytorch, family, n, num_scored, d, k):
    torch_fit, torch_score = pytorch.FUNCTIONS[family.name]
    x, y = make_data((n,), d, k)
    queries, tensors = x[:num_scored], pytorch.tensors(x, y)
    too_large = family is QDA and x.nbytes * k > LARGEST_PEER_ARRAY
    plain_fit = obvious.fit_qda_in_turns if too_large else family.obvious_fit
    fits = [
        timed(exact(functools.partial(plain_fit, num_classes=k)), x, y),
        timed(pytorch.finished(torch_fit), *tensors, k),
        timed(functools.partial(gda.fit, num_classes=k, unbiased=False, **family.options), x, y),
    ]
    scores = [
        timed(exact(family.obvious_score), fits[0].result, queries),
        timed(pytorch.finished(torch_score), fits[1].result, tensors[0][:num_scored]),
        timed(gda.log_posterior, fits[2].result, queries),
    ]
    doubles = tensors[0].double()
    wanted = torch_score(torch_fit(doubles, tensors[1], k), doubles[:CHECKED_ROWS]).exp().tolist()
    found = [np.exp(score.result[:CHECKED_ROWS].tolist()) for score in scores]
    require_close(found[2], wanted, AGREEMENT, f"{family.name} {x.shape}")
    errors = [np.abs(posterior - wanted).max() for posterior in found]
    errors = [f"{errors[2]:.0e}", f"{errors[0]:.0e}, {errors[1]:.0e}"]
    name = family.name + (" in float64" if x.dtype == np.float64 else "")
    return [
        row(f"fit {name}", f"{n:,} × {d}, K={k:,}", fits, ["", ""]),
        row(f"score {name}", f"{num_scored:,} × {d}, K={k:,}", scores, errors),
    ]


def small_row(pytorch):
    data = make_data((DATA_SETS, ROWS), FEATURES, CLASSES)
    batches = list(zip(*(jnp.split(array, PEER_BATCHES) for array in data), strict=True))
    tensors = [pytorch.tensors(*batch) for batch in batches]
    plain = exact(jax.vmap(obvious_labels))
    timings = [
        timed(lambda: [plain(*batch) for batch in batches]),
        timed(pytorch.finished(lambda: [pytorch.label_data_sets(*t, CLASSES) for t in tensors])),
        timed(jax.jit(jax.vmap(our_labels)), *data),
    ]
    labels = np.asarray(timings[2].result[:CHECKED_ROWS])
    for peer in timings[:2]:
        require_close((labels != peer.result[0][:CHECKED_ROWS].tolist()).mean(), 0, 1e-3, "labels")
    shape = f"{DATA_SETS:,} of {ROWS} × {FEATURES}, K={CLASSES}"
    return row("`vmap` of QDA's fit and labels", shape, timings, ["", ""])


def run():
    """No table unless JAX has a GPU. It then needs PyTorch, and about 60 GB on the GPU."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu":
        return []
    from benchmarks import pytorch

    rows = [line for case in CASES for line in large_rows(pytorch, *case)]
    with jax.enable_x64(True):
        rows += [line for case in DOUBLE_CASES for line in large_rows(pytorch, *case)]
    method = (
        f"Measured on one {jax.devices()[0].device_kind}, with PyTorch {pytorch.VERSION}, from "
        "device arrays, in float32 unless stated. Eager calls of `fit` and `log_posterior`, "
        "with all their checks, against `benchmarks/obvious.py` and `benchmarks/pytorch.py`, both "
        "with TF32 off. Obvious JAX fits QDA's 100 classes in turns, and both peers take the small "
        f"data sets in {PEER_BATCHES} batches, to stay in memory. An error is the largest in a "
        "posterior, after the fit and the score, against the PyTorch code in float64."
    )
    columns = ["work", "shape", "obvious JAX, ms", "PyTorch, ms", "gdajax, ms", "gain on obvious"]
    columns += ["gain on PyTorch", "error", "the peers' errors", "compile, s"]
    return [Table("On a GPU", method, columns, [*rows, small_row(pytorch)])]


if __name__ == "__main__":
    for table in run():
        print(table.markdown())
