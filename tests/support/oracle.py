"""Expected values and slices, worked out with no code of the library's."""

import zlib

import numpy as np


def unique(name, shape, dtype="float32"):
    """Every element differs from the others, and the start depends on the name."""
    return (np.arange(int(np.prod(shape))) + zlib.crc32(name.encode()) % 100_000).reshape(shape).astype(dtype)


def oracle_slice(whole, mesh_shape, tensor_map, rank_list, rank):
    coordinate = np.unravel_index(list(rank_list).index(rank), mesh_shape)
    for dim, entry in enumerate(tensor_map):
        for axis in entry if isinstance(entry, tuple) else (entry,):
            if axis != -1:
                whole = np.array_split(whole, mesh_shape[-1 - axis], axis=dim)[coordinate[-1 - axis]]
    return whole.copy()
