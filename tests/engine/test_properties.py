"""The engine against the plain reference, on random graphs, routes, classes and faults."""

from dataclasses import replace

import numpy as np
from engine.reference import fair_rates, make_links, make_tasks, simulate
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from icdsl.sim.engine import ClassPolicy, Links, rates, run

examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)

# Few values, so that events often coincide and links often fill at the same level.
TIMES = st.sampled_from([0, 0, 0, 0.5, 1, 2, 3.7])
SIZES = st.sampled_from([1, 2, 4, 0, 7.3, 12])
COEFFICIENTS = st.sampled_from([1, 0, 0, 1, 0.25, 2])
CAPACITIES = st.sampled_from([1, 2, 4, 2.9, 10, np.inf])
MAGNITUDES = st.builds(lambda digit, power: digit * 10.0**power, st.integers(1, 9), st.integers(-12, 18))

ONE_CLASS = st.just([ClassPolicy()])
STRICT = st.permutations([ClassPolicy(strict=level) for level in range(3)])
MIXED = st.lists(
    st.builds(ClassPolicy, st.sampled_from([1, 3, 0.4, 0]), st.sampled_from([0, 0, 0, 1])), min_size=2, max_size=4
)


@st.composite
def workloads(draw, classes=ONE_CLASS, capacities=CAPACITIES, sizes=SIZES, most_faults=0):
    def several(strategy, count):
        return draw(st.lists(strategy, min_size=count, max_size=count))

    def rows():
        return [several(COEFFICIENTS, link_count) for _ in range(row_count)]

    link_count, row_count, count = draw(st.integers(1, 5)), draw(st.integers(1, 6)), draw(st.integers(1, 12))
    classes = draw(classes)
    links = [make_links(several(capacities, link_count), rows())]
    for since in sorted(draw(st.lists(st.sampled_from([1, 0, 0.5, 2, 3.1, 9]), max_size=most_faults))):
        capacity = [draw(st.sampled_from([old, old, 0, 3]) | capacities) for old in links[-1].capacity]
        fault = make_links(capacity, rows(), since)
        links.append(fault if draw(st.booleans()) else replace(fault, routes=links[-1].routes))
    order = draw(st.permutations(range(count)))
    pairs = draw(st.lists(st.tuples(st.integers(0, count - 1), st.integers(0, count - 1)), max_size=count))
    tasks = make_tasks(
        several(sizes, count),
        several(st.sampled_from([*range(row_count), -1]), count),
        start=several(TIMES, count),
        delay=several(TIMES, count),
        traffic_class=several(st.integers(0, len(classes) - 1), count),
        dependencies=[(order[min(pair)], order[max(pair)]) for pair in pairs if pair[0] != pair[1]],
    )
    return tasks, links, classes


def assert_agrees(tasks, links, classes):
    timeline = run(tasks, links, classes)
    ready, finish, carried = simulate(tasks, links, classes)
    assert_allclose(timeline.finish, finish, rtol=1e-8)
    assert_allclose(timeline.ready, ready, rtol=1e-8)
    assert_allclose(timeline.carried, carried, rtol=1e-8, atol=1e-9 * tasks.size.max())
    assert timeline.sharing_error == 0


@examples
@given(workloads())
def test_one_class(workload):
    assert_agrees(*workload)


@examples
@given(workloads(STRICT))
def test_strict_classes(workload):
    assert_agrees(*workload)


@examples
@given(workloads(MIXED))
def test_weighted_classes(workload):
    assert_agrees(*workload)


@examples
@given(workloads(ONE_CLASS | MIXED, most_faults=4))
def test_faults_and_rerouting(workload):
    assert_agrees(*workload)


@examples
@given(workloads(ONE_CLASS | STRICT, MAGNITUDES, MAGNITUDES))
def test_thirty_orders_of_magnitude_in_one_run(workload):
    assert_allclose(run(*workload).finish, simulate(*workload)[1], rtol=1e-8)


@examples
@given(workloads(MIXED, most_faults=2), st.integers(-300, 300), st.integers(-300, 300))
def test_units_do_not_matter(workload, byte_power, time_power):
    tasks, links, classes = workload
    byte, second = 2.0**byte_power, 2.0**time_power
    scaled = run(
        replace(tasks, start=tasks.start * second, delay=tasks.delay * second, size=tasks.size * byte),
        [Links(each.capacity * byte / second, each.routes, each.since * second) for each in links],
        classes,
    )
    assert_allclose(scaled.finish / second, run(*workload).finish, rtol=1e-10)


def crowd(seed, count, link_count, class_count):
    """Flows of three hops that overlap in time, on links of unequal capacity."""
    random = np.random.default_rng(seed)
    rows = random.permuted(np.tile(np.arange(link_count) < 3, (count, 1)), axis=1)
    tasks = make_tasks(
        random.uniform(1, 10, count),
        range(count),
        start=random.uniform(0, 5, count),
        traffic_class=random.integers(class_count, size=count),
    )
    return tasks, [make_links(random.uniform(5, 15, link_count), rows)]


def test_a_long_chain_of_bottlenecks():
    assert_agrees(*crowd(1, 150, 40, 2), [ClassPolicy(), ClassPolicy(strict=1)])


def test_loans_that_go_round_in_circles():
    assert_agrees(*crowd(2, 30, 10, 2), [ClassPolicy(3), ClassPolicy(1)])


def test_a_large_run_passes_over_small_loans_and_says_so():
    workload = *crowd(3, 600, 60, 2), [ClassPolicy(3), ClassPolicy(1)]
    quick, exact = run(*workload), run(*workload, exact=True)
    assert exact.sharing_error == 0 < quick.sharing_error <= 1e-3
    assert_allclose(quick.finish, exact.finish, rtol=1e-2)


def test_links_that_each_limit_many_flows():
    tasks, links = crowd(4, 120, 8, 1)
    assert_agrees(tasks, links, [ClassPolicy()])


def test_the_rates_of_flows_that_all_run_at_once():
    (tasks, (links,)), classes = crowd(5, 40, 12, 2), [ClassPolicy(), ClassPolicy(strict=1)]
    expected = fair_rates(links.routes.toarray(), links.capacity, tasks.traffic_class, classes)
    assert_allclose(rates(links, tasks.traffic_class, classes), expected, rtol=1e-9, atol=1e-12)
