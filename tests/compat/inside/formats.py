"""Stock MindFormers reads what we write, and describes layouts as we do."""

import dataclasses
import inspect
from math import prod
from unittest.mock import patch

import mindformers.checkpoint.checkpoint as stock
import ml_dtypes
import numpy as np
from mindformers.checkpoint import fully_parallel, layout_adapter, sharded_tensor

import mindformers_ckpt as ours
from mindformers_ckpt.layout import writes
from tests.compat.inside.jobs import error_of
from tests.compat.inside.pipelines import Pipeline
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, parameter, raw_bytes, sharded

SOURCES = {
    "single_rank": (Pipeline(), {}),
    "pp_tp": (Pipeline(2, (1, 1, 2), virtual=2), {}),
    "deduplicated": (Pipeline(2, (2, 1, 2)), {}),
    "all_replicas": (Pipeline(1, (2, 1, 2)), {"remove_redundancy": False, "prefix": None}),
    "fsdp_tp_on_one_dim": (Pipeline(1, (1, 2, 2)), {}),
    "weights_only": (Pipeline(2, (1, 1, 2)), {}),
    "single_rank_in_parts": (Pipeline(), {"threads": 4}),
    "deduplicated_in_parts": (Pipeline(2, (2, 1, 2)), {"threads": 4}),
}
TARGETS = [Pipeline(), Pipeline(2, (1, 1, 2), virtual=2), Pipeline(1, (1, 4, 1))]


def save(root, size, state_of, **options):
    def body(group):
        with ours.Checkpointer(root, group=group, **options) as checkpointer:
            checkpointer.save(7, *state_of(group.rank), consumed_samples=28, global_batch_size=4)

    run_ranks(size, body)


def stock_reads(folder):
    """For each source: how many tensors stock's load_checkpoint was asked for, and those that came out wrong."""
    results = {}
    for case, (source, options) in SOURCES.items():
        has_optimizer, checked, wrong = case != "weights_only", 0, []

        def state_of(rank, layout=source, make=source.marked, has_optimizer=has_optimizer):
            return layout.stages(rank, make), layout.optimizer(rank, make) if has_optimizer else None

        with patch.object(writes, "SMALLEST_PART_BYTES", 1 if "threads" in options else writes.SMALLEST_PART_BYTES):
            save(folder / case, source.size, state_of, **options)
        assert any((folder / case).glob("*/*part01*")) == ("threads" in options)
        for target in TARGETS:
            for rank in range(target.size):
                stages, optimizer = state_of(rank, target, target.blank)
                with target.seen_by_mindformers(rank):
                    for stage in stages:
                        stock.load_checkpoint(str(folder / case), stage, optimizer)
                params = [p for cell in [*stages, optimizer] if cell is not None for p in cell.get_parameters()]
                params = [param for param in params if param.name != "global_step"]
                checked += len(params)
                wrong += [p.name for p in params if not np.array_equal(p.asnumpy(), target.local(p.name, rank))]
        results[case] = {"checked": checked, "wrong": wrong}
    return results


def other_dtypes_and_rank_orders(folder):
    tensors = {"half": unique("half", (4, 6), ml_dtypes.bfloat16), "it's": unique("it's", (4, 2), "int64")}

    def state_of(rank):
        return [cell_of([sharded(n, values, (2, 2), (0, 1), (2, 0, 3, 1), rank) for n, values in tensors.items()])]

    save(folder, 4, state_of)
    params = [parameter(np.zeros_like(values), name) for name, values in tensors.items()]
    stock.load_checkpoint(str(folder), cell_of(params))
    return [raw_bytes(param) == tensors[param.name].tobytes() for param in params]


def stock_refuses(folder):
    values = unique("w", (6, 2))
    cases = {
        "uneven": lambda rank: sharded("w", values, (4,), (0, -1), range(4), rank),
        "copies": lambda rank: parameter(values + rank, "w"),
        "fused": lambda rank: ours.mark_fused(sharded("w", values, (2, 2), (0, -1), range(4), rank), (4, 2), 2),
    }
    results = {}
    for case, make in cases.items():
        save(folder / case, 4, lambda rank, make=make: [cell_of([make(rank)])])
        for path in (folder / case, folder / case / "iteration_00000007"):
            param = parameter(np.zeros_like(values), "w")
            error = error_of(lambda path=path, param=param: stock.load_checkpoint(str(path), cell_of([param])))
            results.setdefault(case, []).append({"error": error, "touched": bool(param.asnumpy().any())})
    return results


def common_json(folder):
    info = ours.CommonInfo(epoch_num=2, step_num=9, global_step=7, loss_scale=8.0, global_batch_size=4)
    step = ours.save_checkpoint(7, {"w": np.ones(2)}, common_info=info, save_checkpoint_path=folder).path
    info.save_common(folder / "alone.json")
    stock.CommonInfo(global_step=3, global_batch_size=2).save_common(str(folder / "stock.json"))
    read = [vars(stock.CommonInfo.load_common(str(path))) for path in (step / "common.json", folder / "alone.json")]
    info.consumed_samples = 30
    step = ours.save_checkpoint(7, {"w": np.ones(2)}, common_info=info, save_checkpoint_path=folder).path
    samples = []
    error = error_of(lambda: samples.append(stock.CommonInfo.load_common(str(step / "common.json")).consumed_samples))
    return {
        "odd_samples": error or samples[0],
        "stock_read": read,
        "we_read": vars(ours.CommonInfo.load_common(folder / "stock.json")),
    }


def signatures(folder):
    def parameters(function):
        return [
            (p.name, repr(p.default))
            for p in inspect.signature(function).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    from mindformers.pynative import callback

    from mindformers_ckpt import callbacks

    homes = {
        stock: ["save_checkpoint", "load_checkpoint", "get_checkpoint_path", "load_hf_checkpoint", "CommonInfo"],
        sharded_tensor: ["ShardedTensor", "get_all_sharded_tensor"],
        fully_parallel: ["apply_balance_shard_strategy"],
    }
    pairs = {name: (getattr(home, name), getattr(ours, name)) for home, names in homes.items() for name in names}
    for name in ("CheckpointCallback", "LossCallback", "MaxLogitsMonitor", "CallbackHandler"):
        pairs[name] = getattr(callback, name), getattr(callbacks, name)
    for theirs, own in [
        (stock.AsyncSaveManager, ours.AsyncSaveManager),
        (layout_adapter.LayoutAdapter, ours.LayoutAdapter),
    ]:
        pairs |= {f"{own.__name__}.{n}": (getattr(theirs, n), getattr(own, n)) for n in vars(theirs) if n[0] != "_"}
    return {name: [parameters(function) for function in pair] for name, pair in pairs.items()}


def plain(value):
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.to_dict()) if hasattr(value, "to_dict") else value


def layouts(folder):
    def is_wanted(name):
        return "norm" not in name

    results = []
    for pipeline in [
        Pipeline(),
        Pipeline(2, (1, 1, 2), 2),
        Pipeline(2, (2, 2, 1)),
        Pipeline(1, (2, 2, 2), 4),
        Pipeline(4, (3, 1, 1)),
    ]:

        def views(adapter, get_all, balance, stages, **where):
            return {
                "layouts": adapter.get_all_layouts(stages, **where),
                "current": adapter.get_current_layout(stages, **where),
                "shards": get_all(stages, **where),
                "filtered": get_all(stages, is_wanted, **where),
                "balanced": balance(stages, **where),
            }

        def on_rank(group, pipeline=pipeline):
            stages = pipeline.stages(group.rank, pipeline.as_dtensor)
            return plain(
                views(
                    ours.LayoutAdapter,
                    ours.get_all_sharded_tensor,
                    ours.apply_balance_shard_strategy,
                    stages,
                    group=group,
                )
            )

        last = pipeline.size - 1
        with pipeline.seen_by_mindformers(last):
            functions = sharded_tensor.get_all_sharded_tensor, fully_parallel.apply_balance_shard_strategy
            theirs = plain(views(layout_adapter.LayoutAdapter, *functions, pipeline.stages(last, pipeline.as_dtensor)))
        results.append({"theirs": theirs, "ours": run_ranks(pipeline.size, on_rank)[last]})
    for views_of in (side for result in results for side in result.values()):
        views_of["loads"] = [
            sum(prod(s["local_shape"]) for s, _ in own.values()) for own in views_of["balanced"].values()
        ]
    return results


SCENARIOS = [stock_reads, other_dtypes_and_rank_orders, stock_refuses, common_json, signatures, layouts]
