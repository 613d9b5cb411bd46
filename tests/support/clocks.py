"""Races with made-up times, so that no test of a search depends on the machine's speed."""

import itertools

import cpukernels as ck
from cpukernels.tuning.timing import Timing


def plan_of(runner):
    """For a contender that `steered` made."""
    (call,) = runner.args
    return runner.func(ck.explain, call.func, *call.args, **call.keywords)


def fake_race(seconds):
    """In place of `race`. `seconds(plan, round)` is asked with a round that never repeats."""
    counter = itertools.count()

    def race(contenders, *, rounds):
        plans = {name: plan_of(each) for name, each in contenders.items()}
        numbers = [next(counter) for _ in range(rounds)]
        return {name: Timing([seconds(plan, i) for i in numbers]) for name, plan in plans.items()}

    return race
