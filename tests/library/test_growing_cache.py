"""A library appends to a decoder's cache in place, and never changes what its caller holds."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrun
from graphrun.compiler.ahead.explorer import Explorer
from tests.library.support import LEVEL, assert_close, checked_output, decoder_model, imported
from tests.validation.graphs import normal

reference = graphrun.load(decoder_model(), engine="numpy")
EMPTY = normal(2, 2, 0, 8), normal(2, 2, 0, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries") / "decoder"
    graphrun.compile(decoder_model(), folder, cpu=LEVEL, dims={"batch": (1, 8)})
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return imported(folder).load(threads=2)


def step(library, past, count=1, seed=0, convert=lambda x: x):
    keys, values = past
    feeds = {"x": normal(len(keys), 2, count, 8, seed=seed), "keys": keys, "values": values}
    expected = reference.run(feeds)
    assert_close(results := library.run(feeds | {"x": convert(feeds["x"])}), expected)
    return results["all_keys"], results["all_values"]


def grown(library):
    return step(library, step(library, EMPTY, 4))


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_a_cache_grows_in_place(library, convert):
    past, held, moves = EMPTY, [], 0
    for seed in range(150):
        present = step(library, past, seed=seed, convert=convert)
        moves += sum(not np.shares_memory(*pair) for pair in zip(present, past, strict=True))
        held += [(each, each.copy()) for each in present]
        past = present
    assert moves == 2 * 3  # For the first row, for room, and for more room.
    assert all(np.array_equal(*pair) for pair in held)


def test_an_output_is_plain_until_it_is_fed_back(library):
    for first in step(library, [each.copy() for each in grown(library)]):
        assert first.flags.c_contiguous and first.flags.writeable
    assert not any(each.flags.writeable for each in grown(library))


CHANGES = {
    "none": lambda x: x,
    "fewer rows": lambda x: x[:, :, : max(x.shape[2] - 1, 1)],
    "later rows": lambda x: x[:, :, x.shape[2] // 2 :],
    "rows in reverse": lambda x: x[:, :, ::-1],
    "other beams": lambda x: x[::-1].copy(),
    "one beam": lambda x: x[:1],
    "float64": lambda x: x.astype(np.float64),
}


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 99), st.sampled_from(list(CHANGES))), max_size=12))
def test_any_cache_can_be_continued_again_or_dropped(library, moves):
    held = [(past := grown(library), [each.copy() for each in past])]
    for number, how in moves:
        past, _ = held.pop(0) if number > 80 else held[number % len(held)]
        present = step(library, list(map(CHANGES[how], past)), number % 3, seed=number)
        held.append((present, [each.copy() for each in present]))
    assert all(all(map(np.array_equal, *pair)) for pair in held)


def test_threads_that_extend_one_cache_each_get_their_own_rows(library):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            past = grown(library)
            results = list(pool.map(step, [library] * 4, [past] * 4, [1] * 4, range(4)))
            assert sum(np.shares_memory(keys, past[0]) for keys, _ in results) == 1
            for seed, (keys, _) in enumerate(results):
                np.testing.assert_array_equal(keys[:, :, -1:], normal(2, 2, 1, 8, seed=seed))


def test_a_cache_outlives_its_model_and_serves_any_other(folder, library):
    with imported(folder).load() as first:
        past = grown(first)
    gc.collect()
    loaded = graphrun.load(decoder_model())
    step(library, step(loaded, step(loaded, step(library, past))))


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's tools")
def test_from_c(folder, tmp_path):
    printed = checked_output(folder, Path(__file__).with_name("growing.c"), tmp_path)
    plain_run, other_input, resized, longer = printed.splitlines()
    assert plain_run.startswith("input 'keys': it must be dense here")
    assert other_input.startswith("input 'x': it must be dense here")
    assert resized == longer == "input 'keys': it has a capacity, but is not as a run gave it."


def test_the_fallback_takes_a_cache_with_room(tmp_path, monkeypatch):
    """Steps of one token have no fast block here, so the two programs take turns."""

    def has_room(explorer, position, rarity):
        return explorer.is_stepwise or not explorer.blocks[position]

    monkeypatch.setattr(Explorer, "_has_room", has_room)
    graphrun.compile(decoder_model(), tmp_path / "mixed", cpu=LEVEL, dims={"batch": (1, 8)})
    with imported(tmp_path / "mixed").load() as library:
        past = normal(1, 2, 2, 8), normal(1, 2, 2, 3)
        for seed, count in enumerate([2, 2, 1, 1, 3, 2, 1, 2]):
            past = step(library, past, count, seed)
