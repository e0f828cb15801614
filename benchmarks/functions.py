"""The core functions through each interface."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import gdajax as gda
from benchmarks.grid import make_data
from benchmarks.harness import Table, measure, ms

ROWS, WIDTH, CLASSES, BATCH = 120_000, 29, 6, 8
LOSS = np.r_[1 - np.eye(CLASSES), np.full((1, CLASSES), 0.2)]
SEEN = np.arange(WIDTH) % 5 != 0

fit = functools.partial(gda.fit, num_classes=CLASSES)

# Each takes a QDA model, an LDA model, rows and labels.
CALLS = {
    "`fit`": lambda qda, lda, x, y: fit(x, y),
    "`fit`, shared": lambda qda, lda, x, y: fit(x, y, shared=True),
    "`fit`, diagonal": lambda qda, lda, x, y: fit(x, y, covariance="diagonal"),
    "`fit`, weighted": lambda qda, lda, x, y: fit(x, y, weights=1.0 + y),
    "`fit`, `LedoitWolf`": lambda qda, lda, x, y: fit(x, y, regularizer=gda.LedoitWolf()),
    "`fit`, `LowRank(4)`": lambda qda, lda, x, y: fit(x, y, covariance=gda.LowRank(4)),
    "`log_posterior`": lambda qda, lda, x, y: gda.log_posterior(qda, x),
    "`log_posterior`, shared": lambda qda, lda, x, y: gda.log_posterior(lda, x),
    "`log_posterior`, one mask": lambda qda, lda, x, y: gda.log_posterior(qda, x, observed=SEEN),
    "`predict`": lambda qda, lda, x, y: gda.predict(qda, x),
    "`decide`": lambda qda, lda, x, y: gda.decide(qda, x, LOSS),
    "`log_density`": lambda qda, lda, x, y: gda.log_density(qda, x),
    "`mahalanobis_sq`, shared": lambda qda, lda, x, y: gda.mahalanobis_sq(lda, x),
    "`project`": lambda qda, lda, x, y: gda.project(lda, x),
    "`whiten`": lambda qda, lda, x, y: gda.whiten(qda, x, 0),
    "`sample`": lambda qda, lda, x, y: gda.sample(jax.random.key(y[0]), qda, len(x)),
}
WITHOUT_GRADIENT = {"`predict`", "`decide`", "`sample`"}


def gradient(call):
    def total(x, qda, lda, y):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(call(qda, lda, x, y)))

    return jax.jit(lambda qda, lda, x, y: jax.grad(total)(x, qda, lda, y))


def run():
    host = make_data(ROWS, WIDTH, CLASSES)
    device = [jnp.asarray(array) for array in host]
    batched = [array.reshape(BATCH, -1, *array.shape[1:]) for array in device]
    models, rows = (fit(*host), fit(*host, shared=True)), []
    for name, call in CALLS.items():
        ways = [(call, host), (jax.jit(call), device)]
        ways.append((jax.jit(jax.vmap(call, (None, None, 0, 0))), batched))
        if name not in WITHOUT_GRADIENT:
            ways.append((gradient(call), device))
        times = [ms(measure(function, *models, *data).seconds) for function, data in ways]
        rows.append([name, *times, *[""] * (4 - len(times))])
    method = (
        f"Milliseconds for {ROWS:,} × {WIDTH} rows in {CLASSES} classes, in float32, with QDA "
        f"unless stated. `vmap` takes the same rows as {BATCH} data sets. `grad` is with respect "
        "to the rows. There is no peer here; the tests check these results."
    )
    columns = ["call", "eager from NumPy", "`jit`", "`vmap`", "`grad`"]
    return [Table("Functions and interfaces", method, columns, rows)]


if __name__ == "__main__":
    print(run()[0].markdown())
