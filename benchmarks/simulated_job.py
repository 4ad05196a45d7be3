"""A job of thousands of ranks in one process: PP 8 x TP 8 x FSDP, 3,000 tensors, and no tensor data."""

from pathlib import Path

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import Lineage, Progress
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.merge import describe, merge
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.layout.sharding import place
from mindformers_ckpt.store.location import locate

STAGES, TP, LAYERS_PER_STAGE = 8, 8, 25
COLUMNS, ROWS, NORM = ((0, 1), -1), (1, 0), (1,)
KINDS = [
    ("self_attention.linear_qkv", (10240, 8192), COLUMNS),
    ("self_attention.linear_proj", (8192, 8192), ROWS),
    ("mlp.linear_fc1", (57344, 8192), COLUMNS),
    ("mlp.linear_fc2", (8192, 28672), ROWS),
    ("input_layernorm", (8192,), NORM),
]


def stage_tensors(stage):
    """(name, shape, tensor_map) of the weights and the Adam state."""
    return [
        (f"{prefix}decoder.layers.{stage * LAYERS_PER_STAGE + layer}.{kind}.weight", shape, tensor_map)
        for layer in range(LAYERS_PER_STAGE)
        for kind, shape, tensor_map in KINDS
        for prefix in ("", "adam_m.", "adam_v.")
    ]


def stage_mesh(stage, ranks):
    size = ranks // STAGES
    return (size // TP, TP), list(range(stage * size, (stage + 1) * size))


def shards_of(rank, ranks):
    stage = rank // (ranks // STAGES)
    mesh, rank_list = stage_mesh(stage, ranks)
    placements = {tensor_map: place(mesh, tensor_map, rank_list) for tensor_map in (COLUMNS, ROWS, NORM)}
    pieces = {tensor_map: placement.piece_of(rank) for tensor_map, placement in placements.items()}
    shards = []
    for name, shape, tensor_map in stage_tensors(stage):
        box = placements[tensor_map].sharding.grid(shape).box(pieces[tensor_map])
        role = "optimizer" if name.startswith("adam_") else "model"
        shards.append(Shard(name, "float32", shape, box, role, placements[tensor_map]))
    return shards


def stage_descriptions(ranks):
    return [describe(shards_of(stage * ranks // STAGES, ranks)) for stage in range(STAGES)]


def simulated_assignment(ranks):
    blobs = [blob for description in stage_descriptions(ranks) for blob in description]
    stages = (rank // (ranks // STAGES) for rank in range(ranks))
    return assign_writers(merge(blobs, [(2 * stage, 2 * stage + 1) for stage in stages]))


def simulated_files(rank, ranks):
    """What a rank would report, for files that are left empty."""
    kinds = ("model", "optimizer", "state")
    return [
        RankFile(paths.rank_file(kind, "checkpoint", rank, ranks), kind, rank, 0, f"{rank:016x}", 0, rank)
        for kind in kinds
    ]


def write_simulated_checkpoint(root, ranks, step=100):
    """A real manifest and tracker, with an empty file in place of each rank's."""
    root = Path(root)
    folder = root / paths.step_folder(step)
    folder.mkdir(parents=True)
    files = [file for rank in range(ranks) for file in simulated_files(rank, ranks)]
    for file in files:
        (folder / file.name).touch()
    writer = IndexWriter(simulated_assignment(ranks), "checkpoint", metadata=False)
    writer.write(locate(folder), locate(folder), Progress(step), Lineage("simulated", 1), "simulated", files)
    (root / paths.TRACKER).write_text(str(step))
    return folder
