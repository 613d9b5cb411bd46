"""Runs `Case`s under pytest-benchmark, and ends with the tables of ratios."""

import pytest
from rich.console import Console

import cpukernels as ck
from cpukernels.bench.measure.case import OURS, everyone_on, measure
from cpukernels.bench.report.tables import tables

MEASUREMENTS = []
NOTES = []


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, help="only this many (default: one, and all)")
    parser.addoption("--rounds", type=int, default=7, help="turns that each contender gets")


def pytest_generate_tests(metafunc):
    if "threads" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("threads")
        counts = [chosen] if chosen else sorted({1, ck.get_num_threads()})
        metafunc.parametrize("threads", counts, ids="threads{}".format, scope="session")


@pytest.fixture
def note():
    """Adds a line to the closing report."""
    return NOTES.append


@pytest.fixture
def compare(benchmark, threads, pytestconfig):
    """Races a case's contenders. pytest-benchmark stores our time, with the peers' beside it."""

    def run(case):
        contenders = case.prepare(threads)
        result = measure(case, contenders, threads, pytestconfig.getoption("rounds"))
        MEASUREMENTS.append(result)
        benchmark.group = f"{case.group}, threads={threads}"
        seconds = {name: timing.seconds for name, timing in result.timings.items()}
        benchmark.extra_info.update(version=1, algo=result.algo, ratio=result.ratio, **seconds)
        with everyone_on(threads):
            benchmark.pedantic(contenders[OURS], rounds=5, warmup_rounds=1)

    return run


def pytest_terminal_summary():
    console = Console(width=120)
    console.print(f"\n{ck.machine()}", *tables(MEASUREMENTS), *NOTES, sep="\n", markup=False)
