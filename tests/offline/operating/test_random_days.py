"""Random orders of saves, rollbacks, pins, holds and prunes, against a model of which steps must stay and go."""

import tempfile
from contextlib import ExitStack

from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, hold, locate, offline, open_checkpoint
from tests.offline.operating.test_following import commit, value
from tests.support.buckets import in_memory
from tests.support.steps import resume

ACTIONS = ("save", "save", "save pinned", "pin", "unpin", "hold", "release", "rollback", "prune")


@settings(max_examples=15)
@given(st.booleans(), st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9)), min_size=8, max_size=16))
def test_what_is_pinned_or_held_stays_and_all_else_ages_out(is_bucket, actions):
    with ExitStack() as stack:
        root = in_memory() if is_bucket else locate(stack.enter_context(tempfile.TemporaryDirectory()))
        ckpt = stack.enter_context(Checkpointer(root, keep_last=2))
        commit(ckpt, step := 1, value=0)
        pinned, held = set(), []

        def steps():
            return {value(open_checkpoint(info.path)): info for info in offline.list_steps(root).steps}

        for serial, (action, choice) in enumerate(actions, 1):
            chosen, info = sorted((found := steps()).items())[choice % len(found)]
            if action.startswith("save"):
                commit(ckpt, step := step + 1, value=serial, pin=action != "save")
                pinned |= {serial} if action != "save" else set()
            elif action in ("pin", "unpin"):
                getattr(offline, action)(info.path)
                pinned = pinned | {chosen} if action == "pin" else pinned - {chosen}
            elif action == "hold":
                own = stack.enter_context(ExitStack())
                held.append((chosen, own.enter_context(hold(info.path)), own))
            elif action == "release" and held:
                held.pop(choice % len(held))[2].close()
            elif action == "prune" or (action == "rollback" and not info.kept_aside):
                ckpt.close()
                if action == "prune":
                    offline.prune(root, keep_last=1, delete=True)
                else:
                    offline.rollback(root, info.step)
                step = resume(ckpt := stack.enter_context(Checkpointer(root, keep_last=2))).step
            assert {number for number, info in steps().items() if info.pinned} == pinned
            assert all(value(reader) == number for number, reader, _ in held)
        commit(ckpt, step + 1, value=100)
        commit(ckpt, step + 2, value=101)
        assert steps().keys() == {100, 101, *pinned, *(number for number, _, _ in held)}
