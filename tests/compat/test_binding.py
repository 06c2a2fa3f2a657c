import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import graphrun
from tests.compat.support import MODEL, feeds, model_bytes

SUM = [[1, 3], [3, 5], [5, 7]]


def bound(runtime):
    session = runtime.InferenceSession(MODEL)
    binding = session.io_binding()
    for name, value in feeds().items():
        binding.bind_cpu_input(name, value)
    return session, binding


def test_outputs_come_in_the_order_of_binding(runtime):
    session, binding = bound(runtime)
    for name in ("picked", "sum", "picked"):
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    assert [value.numpy().tolist() for value in binding.get_outputs()] == [[[0, 1]], SUM]
    binding.copy_outputs_to_cpu()[1][...] = 0
    assert binding.copy_outputs_to_cpu()[1].tolist() == SUM


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_addresses_are_read_and_written_at_each_run(runtime, element_type):
    session, binding = bound(runtime)
    x, total = np.zeros((2, 3, 2), np.float32)
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("sum", "cpu", 0, element_type, total.shape, total.ctypes.data)
    for fill in (10, 20):
        x[...] = fill
        session.run_with_iobinding(binding)
        assert total.tolist() == [[fill + 1, fill + 2]] * 3
    assert binding.get_outputs()[0].data_ptr() == total.ctypes.data


def test_a_state_can_be_bound_as_both_input_and_output(runtime):
    session, binding = bound(runtime)
    state = runtime.OrtValue.ortvalue_from_numpy(array := np.zeros((1, 2), np.float32))
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("sum", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert array.tolist() == [[3, 6]]


@pytest.mark.parametrize("buffer", [np.zeros((2, 3), np.float32), np.zeros((3, 2), np.int32)])
def test_a_buffer_that_does_not_fit_is_left_alone(runtime, buffer):
    session, binding = bound(runtime)
    binding.bind_ortvalue_output("sum", runtime.OrtValue.ortvalue_from_numpy(buffer))
    with pytest.raises(RuntimeError, match=r"sum|output"):
        session.run_with_iobinding(binding)
    assert not buffer.any()


def test_mistakes_in_binding_are_runtime_errors(runtime):
    session, binding = bound(runtime)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="nowhere"):
        binding.bind_cpu_input("nowhere", np.ones(1))
    with pytest.raises(RuntimeError):
        runtime.OrtValue.ortvalue_from_numpy(np.ones(1), "cuda")
    binding.bind_output("sum")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError, match="x"):
        session.run_with_iobinding(binding)


def test_a_value_describes_and_shares_its_array(runtime):
    value = runtime.OrtValue.ortvalue_from_numpy(array := np.ones((2, 3), np.int16))
    facts = value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes()
    assert facts == ([2, 3], "tensor(int16)", onnx.TensorProto.INT16, 12)
    assert value.is_tensor() and value.device_name() == "cpu"
    value.update_inplace(np.full((2, 3), 7, np.int16))
    assert (array == 7).all() and value.data_ptr() == array.ctypes.data
    made = runtime.OrtValue.ortvalue_from_shape_and_type([4], np.float16)
    assert (made.numpy().shape, made.numpy().dtype) == ((4,), np.float16)


def test_bits_can_stand_for_a_type_that_numpy_lacks(runtime):
    cast = model_bytes("g (bfloat16[1] x) => (float[1] y) { y = Cast<to = 1>(x) }")
    bits = np.array([1.5], ml_dtypes.bfloat16).view(np.uint16)
    x = runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    (y,) = runtime.InferenceSession(cast).run_with_ort_values(None, {"x": x})
    assert y.numpy() == 1.5


def test_a_sequence_goes_from_run_to_run(runtime):
    session = runtime.InferenceSession(
        model_bytes("g (seq(float[1]) s) => (seq(float[1]) t) { t = Identity(s) }")
    )
    first = runtime.InferenceSession(
        model_bytes("g (float[1] x) => (seq(float[1]) s) { s = SequenceConstruct(x) }")
    )
    x = runtime.OrtValue.ortvalue_from_numpy(np.ones(1, np.float32))
    (s,) = first.run_with_ort_values(None, {"x": x})
    assert s.is_tensor_sequence() and s.data_type() == "seq(tensor(float))"
    assert session.run(None, {"s": s}) == [[1]]


@pytest.mark.parametrize("maker", [graphrun, onnxruntime])
def test_run_takes_either_runtimes_values(maker):
    values = {name: maker.OrtValue.ortvalue_from_numpy(x) for name, x in feeds().items()}
    assert graphrun.InferenceSession(MODEL).run(["sum"], values)[0].tolist() == SUM


def test_a_strided_view_is_copied_only_for_its_address():
    view = np.arange(6.0).reshape(2, 3)[:, :2]
    value = graphrun.OrtValue.ortvalue_from_numpy(view)
    assert value.numpy() is view
    assert value.data_ptr() == value.numpy().ctypes.data and value.numpy().flags.c_contiguous
