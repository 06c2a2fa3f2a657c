"""docs/domain-ops.md lists onnxruntime's ops, and those of them that stay in a converted file."""

import re
from pathlib import Path

from graphrun.ir import Node
from graphrun.ops.lowering import has_lowering
from graphrun.ops.registry import registered_ops

PAGE = (Path(__file__).parents[2] / "docs" / "domain-ops.md").read_text("utf-8")
DOMAIN = "com.microsoft"
OPS = {name.rpartition(".")[2] for name in registered_ops() if name.startswith(f"{DOMAIN}.")}


def test_the_table_has_each_op():
    rows = "".join(line for line in PAGE.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == OPS | {"SimplifiedLayerNormalization"}


def test_the_exceptions_are_the_ops_with_no_decomposition():
    sentence = re.search(r"The exceptions\s+are (.*?), and a ", PAGE, re.DOTALL)[1]
    kept = {op for op in OPS if not has_lowering(Node(op, (), (), opset=1, domain=DOMAIN))}
    assert set(re.findall(r"`(\w+)`", sentence)) == kept
