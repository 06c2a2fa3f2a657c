"""Blocks that serve every size, 0 and 1 included, as those of a compiled library do."""

from unittest.mock import patch

from graphrun.compiler.lowering.examples import LiveRun
from graphrun.compiler.program import store
from graphrun.ir.sizes import INT32_MAX, Generality
from graphrun.model import profile
from tests.compiler.support import assert_close, blocks, models


def count_general_blocks(nodes, all_feeds, constants=None, outputs="y", tolerance=2e-6):
    """Hold the compiled engine to the numpy engine on all feeds, with every size a symbol."""
    compiled, reference = models(nodes, all_feeds[0], constants, outputs)

    def axis(run, symbol, declared):
        return run._registers[symbol], 0, INT32_MAX

    with (
        patch.multiple(
            LiveRun, generality=Generality.GENERAL, axis=axis, _is_steady=lambda *_: False
        ),
        patch.multiple(store, load=lambda _: [], save=lambda *_: None),
    ):
        for feeds in all_feeds:
            expected = reference.run(feeds)
            for name, actual in compiled.run(feeds).items():
                assert_close(actual, expected[name], tolerance)
            assert "numpy" not in [timing.runner for timing in profile(compiled, feeds)]
        return len(blocks(compiled, all_feeds[0]))
