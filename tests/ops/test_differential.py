"""Every version of every op, on drawn cases: both engines against onnxruntime and ONNX's types."""

import numpy as np
import onnx
import pytest
from hypothesis import Phase, find, given, seed, settings

import graphrun
from graphrun.ir.dtypes import code_of_dtype
from graphrun.model import profile
from tests.ops.case import assert_same
from tests.ops.kernel_coverage import has_kernel, is_numpy_step, needs_kernel
from tests.ops.onnxruntime_differences import is_known_difference
from tests.ops.oracle import kernel_types, run_onnxruntime
from tests.ops.table import case_strategy, drawers, versions

VERSIONS = [(op, version) for op in sorted(drawers()) for version in versions(op)]


@pytest.mark.parametrize(("op", "version"), VERSIONS)
def test_op(op, version):
    compared, on_kernels = [], []

    @settings(max_examples=settings().max_examples // 2)
    @given(case_strategy(op, version))
    def check(case):
        tolerance = case.rtol, case.atol, case.unspecified
        ours = case.run("numpy")
        theirs = None if is_known_difference(case) else run_onnxruntime(case, like=ours)
        if theirs is None:
            assert_types_as_inferred(case, ours)
        else:
            assert_same(ours, theirs, *tolerance)
            compared.append(case)
        on_kernels.append(check_compiled(case, ours))

    if settings().derandomize:  # Or all versions of an op would get the same few cases.
        check = seed(f"{op}-{version}")(check)
    check()
    assert compared or kernel_types(op, version) is None, "onnxruntime checked none of the cases"
    if has_kernel(op, version) and not any(on_kernels):
        # This raises if no case reaches the kernel, so that NumPy was only compared with itself.
        search = settings(max_examples=400, phases=[Phase.generate], derandomize=True)
        find(case_strategy(op, version), lambda x: check_compiled(x, x.run()), settings=search)


def check_compiled(case, expected):
    """Hold the compiled engine to the numpy engine, and tell whether kernels did the work."""
    model = graphrun.load(case.model(), engine="compiled")
    actual = list(model.run(case.feeds).values())
    assert_same(actual, expected, case.rtol, case.atol, case.unspecified)
    if not has_kernel(case.op, case.opset):
        return False
    reasons = [each.reason for each in profile(model, case.feeds) if is_numpy_step(each)]
    assert not (reasons and needs_kernel(case, expected)), f"it ran in NumPy: {reasons}"
    return not reasons and all(np.size(x) for x in expected if isinstance(x, np.ndarray))


def assert_types_as_inferred(case, outputs):
    inferred = onnx.shape_inference.infer_shapes(case.model()).graph
    types = {info.name: info.type.tensor_type for info in (*inferred.output, *inferred.value_info)}
    for name, value in zip(case.output_names, outputs, strict=True):
        if not isinstance(value, np.ndarray) or not types[name].elem_type:
            continue
        assert code_of_dtype(value.dtype) == types[name].elem_type
        if types[name].HasField("shape"):
            for size, dim in zip(value.shape, types[name].shape.dim, strict=True):
                assert size == dim.dim_value or not dim.HasField("dim_value")
