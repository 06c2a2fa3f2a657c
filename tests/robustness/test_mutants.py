from collections import Counter

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.ir import Graph
from tests.compiler.support import check, models, node
from tests.robustness.campaign import MUTANTS_OF_A_MODEL, SOUND, campaign, difference


def test_both_engines_agree_on_mutated_models():
    seeds = [model * MUTANTS_OF_A_MODEL + at for model in range(16) for at in range(20)]
    found = list(campaign(seeds))
    assert [(seed, verdict) for seed, verdict in found if verdict not in SOUND] == []
    tally = Counter(verdict for _, verdict in found)
    assert min(tally["same result"], tally["both refuse"]) > len(found) / 4


def test_a_faulty_branch_that_never_runs_changes_no_dtype():
    faulty = Graph((node("MatMul", "x halves", "a"),), (), ("a",))
    sound = Graph((node("Abs", "x", "b"),), (), ("b",))
    nodes = [
        node("If", "c", "either", then_branch=faulty, else_branch=sound),
        node("Neg", "either"),
    ]
    check(nodes, {"x": np.ones((2, 2), "f4"), "c": np.False_}, {"halves": np.ones((2, 2), "f2")})


def test_an_old_group_normalization_refuses_a_wrong_scale_for_an_empty_input():
    nodes = [node("GroupNormalization", "x s s", opset=18, num_groups=1)]
    for model in models(nodes, ["x"], {"s": np.ones(9, "f4")}):
        with pytest.raises(GraphrunError):
            model.run({"x": np.ones((2, 0, 4), "f4")})


@pytest.mark.parametrize("wrong", [[1, 2.01], [1, np.nan], [[1, 2]]])
def test_the_comparison_sees_a_wrong_result(wrong):
    assert difference([np.float32(wrong)], [np.float32([1, 2])], 2e-4)


@pytest.mark.parametrize("copy", [node("Identity", "x", "a"), node("Neg", "n", "a")])
@pytest.mark.parametrize("own", ["x", "b"])
def test_a_subgraph_may_reuse_an_outer_name(copy, own):
    body = Graph((node("Add", f"a {own}", "sum"),), ("i", "go", own), ("go", "sum"))
    nodes = [node("Neg", "x", "n"), node("Neg", "n", "b"), copy, node("Loop", "m _ b", body=body)]
    check(nodes, {"x": np.float32(1)}, {"m": 3})


def test_a_node_that_no_output_needs_is_not_run_in_a_subgraph_either():
    body = Graph(
        (node("MatMul", "s s", "unused"), node("Neg", "s", "n")), ("i", "c", "s"), ("c", "n")
    )
    check([node("Loop", "m _ x", body=body)], {"x": np.float32(1)}, {"m": 3})
