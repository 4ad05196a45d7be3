"""A device mesh with the methods that MindFormers calls on hyper-parallel's."""

import numpy as np

from tests.compat.on_ranks.cpu import RANK, SIZE, group_of


class Mesh:
    device_type = "cpu"

    def __init__(self, ranks, names, root=None):
        self.ranks, self.mesh_dim_names, self.root_mesh = np.array(ranks), tuple(names), root
        self.mesh_shape, self.ndim = self.ranks.shape, self.ranks.ndim
        self.rank_list = tuple(self.ranks.ravel().tolist())

    def __getitem__(self, names):
        names = (names,) if isinstance(names, str) else tuple(names)
        own = zip(self.mesh_dim_names, self.get_coordinate(), strict=True)
        return Mesh(self.ranks[tuple(np.s_[:] if name in names else at for name, at in own)], names, self)

    def size(self, axis=None):
        return self.ranks.size if axis is None else self.mesh_shape[axis]

    def get_coordinate(self):
        return tuple(np.argwhere(self.ranks == RANK)[0].tolist())

    def get_local_rank(self, axis=0):
        return self.get_coordinate()[self._number_of(axis)]

    def get_rank_list_along_axis(self, axis):
        return list(self[self.mesh_dim_names[self._number_of(axis)]].rank_list)

    def get_group(self, axis=0):
        return group_of(self.get_rank_list_along_axis(axis))

    def _unflatten(self, _axis, sizes, names, **_):
        return Mesh(self.ranks.reshape(sizes), names, self)

    def _flatten(self, name):
        return Mesh(self.rank_list, [name], self)

    def _number_of(self, axis):
        return self.mesh_dim_names.index(axis) if isinstance(axis, str) else axis


def init_device_mesh(_device_type, shape, mesh_dim_names):
    return Mesh(np.arange(SIZE).reshape(shape), mesh_dim_names)
