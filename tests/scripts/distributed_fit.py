"""One of two processes that fit a model together, each holding half of the rows."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import gdajax as gda


def main(address, index, folder):
    jax.config.update("jax_platforms", "cpu")  # Two processes cannot divide one GPU.
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    by_row = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    data = np.load(folder / "data.npz")
    x, y = (
        jax.make_array_from_process_local_data(by_row, np.split(data[name], 2)[index])
        for name in "xy"
    )
    posterior = gda.predict_proba(gda.fit(x, y), x)
    np.save(folder / f"posterior{index}.npy", posterior.addressable_data(0))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
