"""The spelling and order of nodes, the digests of claims, and the names of classes."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import mistudio_mcp
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import Edge, circuit_claim, edge_claim
from mistudio_mcp.graph.nodes import Dictionary, parse_node
from mistudio_mcp.graph.placed import PlacedNode
from mistudio_mcp.graph.sites import Site

SAE = Dictionary("sae_1", "abc", Site(2))
IN_ORDER = ["embed", "head:2.1", "neuron:2.7", "feature:sae_1:4", "head:3.0", "mlp:3", "output"]


def node(name):
    return parse_node(name, lambda _: SAE, lambda cluster_id: SAE.cluster(cluster_id, [5, 4]))


@pytest.mark.parametrize("name", [*IN_ORDER, "cluster:cluster_1", "error:sae_1"])
def test_a_node_is_written_as_it_is_read(name):
    assert node(name).name == name
    assert PlacedNode.parse(f"{name}@-1", node) == PlacedNode(node(name), -1)


@pytest.mark.parametrize("name", ["", "head:9", "head:9x6", "mlp:-1", "mlp:\u0663", "feature:4", "Output", "embed:0"])
def test_other_spellings_are_refused(name):
    with pytest.raises(Refusal, match="head:9"):
        node(name)


def test_a_node_precedes_those_that_read_it():
    nodes = list(map(node, IN_ORDER))
    assert [[a.precedes(b) for b in nodes] for a in nodes] == [[i < j for j in range(7)] for i in range(7)]
    assert not node("head:3.0").precedes(node("mlp:3"), parallel_blocks=True)
    assert not node("head:3.0").precedes(node("head:3.1"))
    assert not node("neuron:3.0").precedes(node("mlp:3"))


def test_a_claim_goes_by_weights_and_features_and_tells_ports_apart():
    up, down = node("feature:sae_1:4"), node("head:3.0")
    same = [up, Dictionary("sae_2", "abc", Site(2)).feature(4), SAE.cluster("one", [4])]
    assert len({edge_claim("m", Edge(source, down, "q")) for source in same}) == 1
    others = [Edge(up, down, port) for port in ("q", "k", None)] + [Edge(node("error:sae_1"), down, "q")]
    assert len({edge_claim("m", edge) for edge in others}) == 4
    assert circuit_claim("m", [node("cluster:c"), down]) == circuit_claim("m", [down, SAE.feature(5), up])
    assert circuit_claim("m", [up, down]) != circuit_claim("m", [up])


def test_no_two_classes_share_a_name():
    modules = (ast.parse(path.read_text()) for path in Path(mistudio_mcp.__file__).parent.rglob("*.py"))
    names = Counter(part.name for module in modules for part in module.body if isinstance(part, ast.ClassDef))
    assert (len(names) > 200, [name for name, count in names.items() if count > 1]) == (True, [])
