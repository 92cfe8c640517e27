"""Two processes save an array that neither holds whole, and load it in another layout."""

import sys

import numpy as np

import cotan
from cotan.toolkit import checkpoints, partitioning

cotan.distributed.initialize()
partitioner, whole = partitioning.PjitPartitioner(), np.arange(24, dtype=np.float32).reshape(4, 6)
assert partitioner.get_data_layout(4) == (4, cotan.process_index(), 2, True)
assert partitioning.PjitPartitioner(2).get_data_layout(4) == (4, 0, 1, cotan.process_index() == 0)
by_rows, gather = partitioning.make_shard_and_gather_fns(cotan.P("data"), mesh=partitioner.mesh)
by_columns, _ = partitioning.make_shard_and_gather_fns(cotan.P(None, "data"), mesh=partitioner.mesh)
for format, gather_fns in (("safetensors", None), ("msgpack", gather)):
    path = f"{sys.argv[1]}/{format}"
    checkpoints.save(path, {"w": by_rows(whole)}, gather_fns, format=format)
    (shard,) = checkpoints.load(path, {"w": by_columns(0 * whole)})["w"].addressable_shards
    np.testing.assert_array_equal(shard.data, np.split(whole, 2, 1)[cotan.process_index()])
print("fine")
