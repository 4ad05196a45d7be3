"""Optimizer state and moving averages follow their weights to other layouts, whatever MindSpore calls them."""

import copy
import inspect
import shutil

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mindspore import mint, nn
from mindspore.experimental import optim

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    LayoutError,
    load_checkpoint,
    mark_fused,
    mark_sharded,
    open_checkpoint,
    renumber_layers,
)
from tests.runtimes.mindspore import wrapped_jobs
from tests.runtimes.mindspore.wrapped_jobs import Stage, TrainCell, expected, fill, state_of
from tests.support.oracle import oracle_slice, unique
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, parameter, sharded

ARGUMENTS = {"learning_rate": 0.1, "lr": 0.1, "momentum": 0.9, "amsgrad": True, "use_amsgrad": True, "centered": True}


def optimizer_classes():
    for module in (nn, optim, mint.optim):
        for name, kind in vars(module).items():
            is_optimizer = inspect.isclass(kind) and issubclass(kind, nn.Optimizer | optim.Optimizer)
            if is_optimizer and name not in ("Optimizer", "OptTFTWrapper"):  # the latter is only built on Ascend
                yield pytest.param(kind, id=f"{module.__name__.removeprefix('mindspore.')}.{name}")


def make(kind, weights):
    if kind is nn.LARS:
        return kind(make(nn.Momentum, weights))
    if kind in (nn.Momentum, nn.Lamb):
        return kind(weights, 0.1, 0.9)
    if kind is mint.optim.FusedAdamW:  # on the CPU it cannot lay several weights end to end
        weights = [{"params": [weight]} for weight in weights]
    known = inspect.signature(kind.__init__).parameters if kind is not nn.AdaFactor else ()
    return kind(weights, **{name: value for name, value in ARGUMENTS.items() if name in known})


def save(root, group, *job, **options):
    with Checkpointer(root, group=group) as ckpt:
        ckpt.save(1, *job, **options)


def resume(root, group, *job, **options):
    with Checkpointer(root, group=group) as ckpt:
        return ckpt.resume(*job, **options)


def assert_filled(optimizer):
    states = list(state_of(optimizer))
    assert states
    for attribute, state, weight in states:
        np.testing.assert_array_equal(state.asnumpy(), expected(attribute, state, weight), err_msg=attribute)


@pytest.mark.parametrize("kind", list(optimizer_classes()))
def test_every_optimizer_reshards_though_it_was_built_before_the_renumbering(root, kind):
    def first_run(group):
        number, ranks = (0, [0]) if group.rank == 0 else (1, [1, 2])
        stage = Stage([number], group.rank, ranks)
        optimizer = make(kind, stage.trainable_params())
        fill(optimizer)
        save(root, group, renumber_layers(stage, number), optimizer)

    run_ranks(3, first_run)
    stage = Stage([0, 1], 0, [0], appends=False)
    optimizer = make(kind, stage.trainable_params())
    assert resume(root, None, stage, optimizer).missing == []
    assert_filled(optimizer)


@pytest.mark.parametrize("auto_prefix", [True, False])
def test_renumbering_completes_the_names_that_mindspore_leaves_short(auto_prefix):
    def stage():
        cell = nn.Cell(auto_prefix=auto_prefix)
        cell.blocks = nn.CellList(auto_prefix=auto_prefix)
        for _ in range(2):
            cell.blocks.append(nn.Dense(2, 2, has_bias=False))
        return cell

    with pytest.raises(InvalidArgumentError, match=r"the `container` that 'blocks\.0\.weight' has"):
        renumber_layers(stage(), 4)
    names = [param.name for param in renumber_layers(stage(), 4, container="blocks").get_parameters()]
    assert names == ["blocks.4.weight", "blocks.5.weight"]


def prefixed(stage, optimizer):
    stage.update_parameters_name("model.")
    return stage, optimizer


WRAPPINGS = {
    "mindspore's wrappers": lambda s, o: (nn.TrainOneStepCell(nn.WithLossCell(s, nn.MSELoss()), o), None),
    "auto_prefix": lambda s, o: (TrainCell(s, o), None),
    "auto_prefix, passed bare": lambda s, o: (TrainCell(s, o).network, o),
    "a prefix": prefixed,
    "a mapping": lambda s, o: ({f"my.{p.name}": p for p in s.get_parameters()}, o),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize("kind", [nn.Adam, nn.ASGD])
def test_wrapping_undoes_neither_the_renumbering_nor_the_counter(root, wrap, kind):
    def job(numbers, rank, ranks):
        stage = renumber_layers(Stage(numbers, rank, ranks), numbers[0])
        optimizer = make(kind, stage.trainable_params())
        return optimizer, wrap(stage, optimizer)

    def first_run(group):
        optimizer, passed = job([group.rank], group.rank, [group.rank])
        fill(optimizer)
        save(root, group, *passed, global_batch_size=8)

    def second_run(group):
        optimizer, passed = job([0, 1], group.rank, [0, 1])
        assert resume(root, group, *passed, global_batch_size=2).step == 4
        assert optimizer.global_step.asnumpy() == 3  # moved with the step
        assert_filled(optimizer)

    run_ranks(2, first_run)
    run_ranks(2, second_run)


def test_state_is_found_by_what_it_was_cloned_from_or_by_its_place(root):
    class Own(nn.Optimizer):
        def __init__(self, weights):
            super().__init__(0.1, weights)
            self.nameless = ms.ParameterTuple([ms.Parameter(ms.ops.zeros(w.shape)) for w in weights])
            self.backwards = [weight.clone("zeros") for weight in reversed(weights)]
            for number, state in enumerate(self.backwards):
                state.name = f"slot{number}"
            of_first = [weights[0].clone("zeros") for _ in range(4)]
            for state, name in zip(of_first, ["u.a", "u.b", "first", "second"], strict=True):
                state.name = name
            self.alike, self.both = of_first[:2], of_first[2:]
            self.reordered = [ms.Parameter(ms.ops.zeros(w.shape), f"v.{w.name}") for w in reversed(weights)]

    def job(rank, ranks):
        weights = [sharded(name, unique(name, (4,)), (len(ranks),), (0,), ranks, rank) for name in "ab"]
        return cell_of(weights), Own(weights)

    def first_run(group):
        stage, optimizer = job(group.rank, [0, 1])
        for states in (optimizer.nameless, optimizer.backwards[::-1], optimizer.reordered[::-1], optimizer.alike):
            for state, weight in zip(states, optimizer.parameters, strict=True):
                state.set_data(weight * 2)
        save(root, group, stage, optimizer)

    run_ranks(2, first_run)
    for name in ("nameless.a", "nameless.b", "backwards.a", "backwards.b", "v.a", "v.b", "u.a", "u.b"):
        np.testing.assert_array_equal(open_checkpoint(root).read(name), unique(name[-1], (4,)) * 2)
    assert {"first", "second"} < set(open_checkpoint(root).names())


def test_an_optimizer_that_holds_the_model(root):
    net, table = nn.SequentialCell(nn.Dense(2, 2, has_bias=False)), ms.Tensor([0.1] * 4)
    save(root, None, net, nn.thor(net, table, table, 0.9))
    assert {"0.weight", "moments.0.weight"} < set(open_checkpoint(root).names())


def test_optimizers_that_differ_in_their_counters_each_keep_their_own(root):
    def job(names):
        weights = [parameter(np.ones(2, "f4"), name) for name in names]
        return cell_of(weights), [nn.Adam([weight], beta1=0.5) for weight in weights]

    stage, optimizers = job(["generator", "critic"])
    for optimizer in (*optimizers, optimizers[1]):
        optimizer((ms.ops.ones(2),))
    save(root, None, stage, optimizers)

    def body(group):
        stage, optimizers = job([["generator", "critic"][group.rank]] if group.size > 1 else ["generator", "critic"])
        resume(root, group, stage, optimizers)
        return [(int(one.global_step), float(one.beta1_power)) for one in optimizers]

    assert run_ranks(1, body) == [[(1, 0.5), (2, 0.25)]]
    assert run_ranks(2, body) == [[(1, 0.5)], [(2, 0.25)]]


def test_parameters_that_share_a_name_have_the_same_names_before_and_after_the_first_call(root):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__(auto_prefix=False)
            self.first, self.second = nn.Dense(2, 2), nn.Dense(2, 2)

        def construct(self, x):
            return self.second(self.first(x))

    trained, fresh, x = Net(), Net(), ms.ops.ones((1, 2))
    result = trained(x).asnumpy()
    save(root, None, trained)
    resume(root, None, fresh)
    np.testing.assert_array_equal(fresh(x).asnumpy(), result)


LAYOUTS = [
    ((1,), (-1, -1, -1)),
    ((2,), (-1, 0, -1)),
    ((3,), (-1, 0, -1)),
    ((2,), (-1, -1, 0)),
    ((2,), (0, -1, -1)),
    ((2, 2), (-1, 1, 0)),
    ((2, 2), (-1, (1, 0), -1)),
]


def factored_job(group, mesh, tensor_map):
    """AdaFactor's moments after one step are the means of the squared gradient, which is the weight here."""
    whole = np.random.default_rng(0).uniform(1, 2, (2, 5, 3)).astype("f4")
    weight = sharded("w", whole, mesh, tensor_map, range(group.size), group.rank)
    return cell_of([weight]), nn.AdaFactor([weight]), weight.asnumpy() ** 2


@settings(max_examples=7)
@given(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_factored_moments_reshard(tmp_path_factory, before, after):
    root = tmp_path_factory.mktemp("factored")

    def first_run(group):
        stage, optimizer, squares = factored_job(group, *before)
        optimizer.exp_avg_sq_row[0].set_data(ms.Tensor(squares.mean(-1)))
        optimizer.exp_avg_sq_col[0].set_data(ms.Tensor(squares.mean(-2)))
        save(root, group, stage, optimizer)

    def second_run(group):
        stage, optimizer, squares = factored_job(group, *after)
        assert resume(root, group, stage, optimizer).same_layout == (before == after)
        # Each element stands for the mean of the piece that held it.
        whole = np.random.default_rng(0).uniform(1, 2, (2, 5, 3)).astype("f4") ** 2
        for dim, state in [(2, optimizer.exp_avg_sq_row[0]), (1, optimizer.exp_avg_sq_col[0])]:
            cut = tuple(entry if number == dim else -1 for number, entry in enumerate(before[1]))
            ranks, known = range(np.prod(before[0])), np.empty(whole.size)
            for rank in ranks:
                places = oracle_slice(np.arange(whole.size).reshape(whole.shape), before[0], cut, ranks, rank)
                known[places] = whole.ravel()[places].mean(dim, keepdims=True)
            own = oracle_slice(known.reshape(whole.shape), *after, range(group.size), group.rank)
            np.testing.assert_allclose(state.asnumpy(), own.mean(dim), rtol=1e-6)
            assert before != after or state.asnumpy().tobytes() == squares.mean(dim).tobytes()

    run_ranks(int(np.prod(before[0])), first_run)
    run_ranks(int(np.prod(after[0])), second_run)


def test_adafactor_from_two_ranks_has_the_moments_of_a_run_on_one(root):
    def stepped(rank, size):
        shapes = {"matrix": (5, 4), "scale": (4,)}
        weights = [
            sharded(name, unique(name, shape) % 7 + 1, (size,), (0, -1)[: len(shape)], range(size), rank)
            for name, shape in shapes.items()
        ]
        optimizer = nn.AdaFactor(weights)
        optimizer(tuple(weight * 2 for weight in weights))
        return cell_of(weights), optimizer

    def moments(optimizer):
        states = (*optimizer.exp_avg_sq_row, *optimizer.exp_avg_sq_col, *optimizer.exp_avg_sq)
        return np.concatenate([state.asnumpy() for state in states])

    run_ranks(2, lambda group: save(root, group, *stepped(group.rank, 2)))
    stage, optimizer = stepped(0, 1)
    whole = moments(optimizer)
    fill(optimizer)
    load_checkpoint(root, stage, optimizer)
    np.testing.assert_allclose(moments(optimizer), whole, rtol=1e-6)


def test_a_factored_moment_is_fused_like_its_weight(root):
    def job(rank, size):
        rows = np.concatenate([np.split(part, size)[rank] for part in np.split(np.arange(8, dtype="f4"), 2)])
        weight = mark_sharded(parameter(np.stack([rows, rows], 1), "w"), (8, 2), (size,), (0, -1))
        return cell_of([mark_fused(weight, (4, 4), size)]), nn.AdaFactor([weight])

    def first_run(group):
        stage, optimizer = job(group.rank, 2)
        optimizer.exp_avg_sq_row[0].set_data(stage.p0.mean(1))
        save(root, group, stage, optimizer)

    run_ranks(2, first_run)
    stage, optimizer = job(0, 1)
    resume(root, None, stage, optimizer)
    assert optimizer.exp_avg_sq_row[0].asnumpy().tolist() == list(range(8))


@pytest.mark.parametrize("kind", wrapped_jobs.OLD_OPTIMIZERS)
def test_format_1_resumes_under_the_names_that_it_holds(root, kind):
    shutil.copytree(DATA / "format_1_own_names" / kind, root)

    def body(group):
        for step in (1, 2):  # the second is saved under today's names
            job = wrapped_jobs.old_job(kind, group.rank)
            with Checkpointer(root, group=group) as ckpt:
                assert ckpt.resume(*job).step == step
                ckpt.save(step + 1, *job)
            for param in wrapped_jobs.parameters_of(*job):
                if not param.name.startswith("learning_rate"):
                    np.testing.assert_array_equal(param.asnumpy(), wrapped_jobs.old_values(param, group.rank))

    run_ranks(2, body)


def test_mindspores_own_file_loads_into_shards_under_its_names(tmp_path):
    def job(rank, ranks):
        stage = Stage([0], rank, ranks, appends=False)
        optimizer = nn.AdaFactor(stage.trainable_params())
        return nn.TrainOneStepCell(stage, optimizer), optimizer

    cell, optimizer = job(0, [0])
    fill(optimizer)
    ms.save_checkpoint(cell, path := str(tmp_path / "theirs.ckpt"))

    def body(group):
        cell, optimizer = job(group.rank, [0, 1])
        load_checkpoint(path, cell, group=group)
        assert_filled(optimizer)

    run_ranks(2, body)


def clones(stage):
    return ms.ParameterTuple(stage.trainable_params()).clone("ema")


def by_value(stage):
    return {p.name: ms.Parameter(p.asnumpy().copy(), requires_grad=False) for p in stage.trainable_params()}


def cell_with_weights(stage):
    cell = nn.Cell()
    cell.weights, cell.averages = ms.ParameterTuple(stage.trainable_params()), clones(stage)
    cell.updates = ms.Parameter(ms.Tensor(3.0))
    return cell


def copy_with_prefix(stage):
    cell = nn.Cell()
    cell.ema = copy.deepcopy(stage)
    return cell


@pytest.mark.parametrize(
    ("place", "average"),
    [("extra", make) for make in (copy.deepcopy, clones, by_value, cell_with_weights, copy_with_prefix)]
    + [("stages", make) for make in (clones, cell_with_weights, copy_with_prefix)],
)
def test_a_moving_average_reshards_like_the_weights(root, place, average):
    def job(numbers, rank, ranks):
        stage = renumber_layers(Stage(numbers, rank, ranks), numbers[0])
        ema, weights = average(stage), stage.trainable_params()
        params = ema.get_parameters() if isinstance(ema, nn.Cell) else ema.values() if isinstance(ema, dict) else ema
        params = [param for param in params if param.shape and not any(param is weight for weight in weights)]
        passed = {"stages": stage, "extra": {"ema": ema}} if place == "extra" else {"stages": [stage, ema]}
        return passed, list(zip(params, weights, strict=True))

    def first_run(group):
        number, ranks = (0, [0]) if group.rank == 0 else (1, [1, 2])
        passed, pairs = job([number], group.rank, ranks)
        for param, weight in pairs:
            param.set_data(weight * 3)
        save(root, group, **passed)

    def second_run(group):
        passed, pairs = job([0, 1], group.rank, [0, 1])
        assert resume(root, group, **passed).extra == passed.get("extra", {})
        for param, weight in pairs:
            np.testing.assert_array_equal(param.asnumpy(), weight.asnumpy() * 3)

    run_ranks(3, first_run)
    run_ranks(2, second_run)


def test_clones_that_were_made_before_the_renumbering_follow_it(root):
    stages = [Stage([number], 0, [0]) for number in (0, 1)]
    ema = [param for stage in stages for param in clones(stage)]
    save(root, None, [renumber_layers(stage, number) for number, stage in enumerate(stages)], extra={"ema": ema})
    stored = open_checkpoint(root).extra["ema"]
    np.testing.assert_array_equal(stored["ema.layers.1.bias"], stages[1].layers[0].bias.asnumpy())


def test_a_moving_average_in_extra_need_not_be_asked_for_and_can_be_left_out(root):
    stage = Stage([0], 0, [0], appends=False)
    optimizer, ema = nn.Adam(stage.trainable_params()), copy.deepcopy(stage)
    ema.layers[0].bias.set_data(ms.ops.ones(5))
    save(root, None, stage, optimizer, extra={"ema": ema})
    assert resume(root, None, stage, extra={"ema": copy.deepcopy(stage)}).unexpected == []  # nor need the optimizer
    fresh = copy.deepcopy(stage)
    resume(root, None, stage, optimizer, extra={"ema": fresh}, exclude="extra.ema")
    np.testing.assert_array_equal(fresh.layers[0].bias.asnumpy(), stage.layers[0].bias.asnumpy())
    fresh.load_state_dict(resume(root, None, stage, optimizer).extra["ema"])
    assert fresh.layers[0].bias.asnumpy().tolist() == [1] * 5
    assert open_checkpoint(root).extra["ema"]["layers.0.bias"].tolist() == [1] * 5


def test_a_moving_average_that_was_stored_as_a_value_still_resumes(root):
    stage = Stage([0], 0, [0], appends=False)
    ones = {name: np.ones(param.shape, "f4") for name, param in stage.state_dict().items()}
    save(root, None, stage, extra={"ema": {name: ms.Tensor(array) for name, array in ones.items()}})
    resume(root, None, stage, extra={"ema": (ema := copy.deepcopy(stage))})
    assert all(param.asnumpy().min() == 1 for param in ema.get_parameters())


def test_a_copy_under_the_weights_own_names_is_refused_as_a_stage_with_advice_that_works(root):
    stage = Stage([0], 0, [0])
    ema = copy.deepcopy(stage)
    ema.layers[0].bias.set_data(ms.ops.ones(5))
    with pytest.raises(LayoutError, match="moving average of the weights in `extra`"):
        save(root, None, [stage, ema])
    save(root, None, stage, extra={"ema": ema})
    assert open_checkpoint(root).read("extra:ema.0.bias").tolist() == [1] * 5
