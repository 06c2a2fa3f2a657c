import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun.ir.sizes import (
    Symbols,
    Undecided,
    bounds,
    evaluated,
    expression,
    maximum,
    minimum,
    written,
)

OPERATIONS = [operator.add, operator.sub, operator.mul, minimum, maximum]
OPERATIONS += [lambda a, b: a // maximum(b, 1), lambda a, b: a % maximum(b, 1)]
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=12,
)
values = st.fixed_dictionaries({name: st.integers(0, 40) for name in "abc"})


def computed(tree, symbols):
    if isinstance(tree, tuple):
        return tree[0](computed(tree[1], symbols), computed(tree[2], symbols))
    return symbols.get(tree, tree)


@given(trees, values, values)
def test_an_expression_has_the_value_of_its_arithmetic(tree, examples, others):
    scope = Symbols()
    size = computed(tree, {name: scope.symbol(name, example=x) for name, x in examples.items()})
    assert getattr(size, "example", size) == computed(tree, examples)
    expected, (low, high) = computed(tree, others), bounds(size)
    assert low <= expected <= high
    assert evaluated(expression(size), others.get) == expected
    assert eval(written(expression(size)), {}, others) == expected


def test_equal_sizes_are_one_object_and_read_well():
    scope = Symbols()
    past, new, height = map(scope.symbol, ("past", "new", "height"))
    assert (past + new) * 12 * new // (new * (new + past)) == 12
    assert (past + new) * 2 - past is past + new + new
    halved = (height + 2 - 3) // 2 + 1
    sizes = past + 1, halved, (halved + 1) // 2, new - 2 * past, minimum(new, 512)
    assert list(map(str, sizes)) == [
        "past + 1",
        "(height + 1) // 2",
        "(height + 3) // 4",
        "new - 2 * past",
        "min(new, 512)",
    ]


def test_only_what_the_ranges_prove_is_decided():
    n = Symbols().symbol("n")
    assert n + 1 > 0
    assert n != -1
    for question in (lambda: n > 3, lambda: n == 1, lambda: int(n), lambda: bool(n)):
        with pytest.raises(Undecided):
            question()
