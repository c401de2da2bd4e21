"""The kernel's max-flow against networkx's, which counts in Python's integers and so is exact at any size."""

import networkx as nx
import numpy as np
import pytest

from planner.solvers.search._kernel import UNCUTTABLE, minimum_cut

SOURCE, SINK = 0, 1


def ours(nodes, arcs):
    found = minimum_cut(nodes, *np.array(arcs, dtype=np.int64).reshape(-1, 3).T)
    return found and (found[0], set(np.flatnonzero(found[1]).tolist()))


def theirs(nodes, arcs):
    """The flow, and the nodes that can still send some to the sink."""
    network = nx.DiGraph()
    network.add_nodes_from(range(nodes))
    for tail, head, capacity in arcs:
        network.add_edge(tail, head, capacity=capacity + network.get_edge_data(tail, head, {}).get("capacity", 0))
    residual = nx.flow.edmonds_karp(network, SOURCE, SINK)
    with_room = nx.DiGraph(edge for edge, arc in residual.edges.items() if arc["flow"] < arc["capacity"])
    with_room.add_node(SINK)
    flow = residual.graph["flow_value"]
    return (flow, {SINK} | nx.ancestors(with_room, SINK)) if flow < UNCUTTABLE else None


def with_capacities(rng, ends, largest, hard_share):
    return [
        (tail, head, UNCUTTABLE if rng.random() < hard_share else int(rng.integers(largest))) for tail, head in ends
    ]


@pytest.mark.parametrize("largest", [2, 10, 2**33, 2**55])
def test_any_small_network_has_networkxs_flow_and_cut(largest):
    """With loops, parallel arcs, empty arcs, and arcs into the source and out of the sink."""
    flows = set()
    for seed in range(300):
        rng = np.random.default_rng(seed)
        nodes = int(rng.integers(2, 20))
        arcs = with_capacities(rng, rng.integers(nodes, size=(rng.integers(5 * nodes), 2)).tolist(), largest, 0.2)
        found = ours(nodes, arcs)
        assert found == theirs(nodes, arcs), seed
        flows.add(found and bool(found[0]))
    assert flows == {None, False, True}


@pytest.mark.parametrize("largest", [4, 2**45])
def test_a_long_network_has_networkxs_flow_and_cut_in_any_order_of_arcs(largest):
    """Flow has far to go here, so labels are set right on the way and levels run empty."""
    for seed in range(12):
        rng, nodes = np.random.default_rng(seed), 300
        ends = [(node, int(np.clip(node + step, 2, nodes - 1))) for node in range(2, nodes) for step in (-3, -1, 1, 2)]
        arcs = with_capacities(rng, ends, 3 * largest, 0.3)
        ends = [(SOURCE, node) for node in rng.integers(2, nodes * 2 // 3, 30).tolist()]
        ends += [(node, SINK) for node in rng.integers(nodes // 3, nodes, 30).tolist()]
        arcs += with_capacities(rng, ends, largest, 0)
        assert ours(nodes, arcs) == ours(nodes, rng.permutation(arcs)) == theirs(nodes, arcs), seed


def test_of_equal_cuts_the_one_nearest_the_sink_is_taken():
    assert ours(4, [(SOURCE, 2, 5), (2, 3, 5), (3, SINK, 5)]) == (5, {SINK})


def test_hard_arcs_that_meet_do_not_overflow():
    arcs = [arc for node in range(3, 40) for arc in ((SOURCE, node, UNCUTTABLE), (node, 2, UNCUTTABLE))]
    assert ours(40, [*arcs, (2, SINK, UNCUTTABLE - 1)]) == (2**62 - 1, {SINK})


def test_a_chain_of_200_000_nodes_is_cut_at_its_narrowest():
    path = [SOURCE, *range(2, 200_000), SINK]
    capacities = [2**40 + abs(at - 150_000) for at in range(len(path) - 1)]
    arcs = list(zip(path[:-1], path[1:], capacities, strict=True))
    assert ours(len(path), arcs) == (2**40, set(path[150_001:]))


@pytest.mark.parametrize(
    ("nodes", "arcs", "message"),
    [
        (1, [], "a source and a sink"),
        (2, [(SOURCE, 2, 1)], "not a node"),
        (2, [(-1, SINK, 1)], "not a node"),
        (2, [(SOURCE, 2**32 + SINK, 1)], "not a node"),
        (2, [(SOURCE, SINK, -1)], "0 or more"),
        (2, [(SOURCE, SINK, 2**61)] * 2, r"below 2\^62 together"),
    ],
)
def test_a_network_that_cannot_be_cut_exactly_is_refused(nodes, arcs, message):
    with pytest.raises(ValueError, match=message):
        ours(nodes, arcs)
