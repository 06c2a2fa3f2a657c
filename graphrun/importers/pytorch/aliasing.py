"""Which of PyTorch's ops share memory with an argument, and which write to one."""

from graphrun.importers.pytorch.calls import AtenCall


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


# Each result is a view of the first argument.
VIEWS = _aten(
    "_conj _unsafe_view adjoint alias as_strided broadcast_to chunk conj detach diagonal dsplit "
    "expand expand_as hsplit imag lift_fresh linalg_diagonal mH mT matrix_H moveaxis movedim "
    "narrow numpy_T permute positive real resolve_conj resolve_neg select slice split "
    "split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unfold "
    "unsafe_chunk unsafe_split unsqueeze view view_as view_as_complex view_as_real vsplit "
    "unsafe_split_with_sizes "
    # In eval mode these give back their input itself.
    "alpha_dropout dropout feature_alpha_dropout feature_dropout"
)
# Each result is a view of the input at the same position.
PARALLEL_VIEWS = _aten("atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid")
# They update the running statistics that they are given, under this flag.
TRAINING_FLAGS = {
    **dict.fromkeys(_aten("batch_norm native_batch_norm _native_batch_norm_legit"), "training"),
    "aten.instance_norm": "use_input_stats",
}

_RESHAPES = _aten("flatten ravel reshape reshape_as")
_CONVERSIONS = _aten("contiguous to type_as")
_SOMETIMES_VIEWS = _aten("cartesian_prod einsum sum_to_size")


def functional_op(op: str) -> tuple[str, bool]:
    """The op that computes the same as a new tensor, and whether `op` writes to its argument."""
    space, _, name = op.partition(".")
    if space != "aten":
        return op, False
    if name in ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"):
        return f"aten.__{name[3:]}", True
    if not name.endswith("_") or name.endswith("__"):
        return op, False
    # Such as transpose_, after which the graph reads only the node's result.
    return op[:-1], op[:-1] not in VIEWS


def is_view(op: str, call: AtenCall) -> bool | None:
    """Whether the op's result shares memory with its first input. None if the file cannot tell."""
    if op in VIEWS or op in PARALLEL_VIEWS:
        return True
    source, result = (next(iter(metas), None) for metas in (call.input_metas, call.output_metas))
    if source is None or result is None:
        return False
    if op in _RESHAPES:
        # A copy is contiguous, and a view is contiguous only if its source is.
        if source.is_contiguous or result.is_contiguous is False or source == result:
            return True
        return None if None in (source.is_contiguous, result.is_contiguous) else False
    if op in _CONVERSIONS:
        return source == result and not call.arguments.get("copy")
    return None if op in _SOMETIMES_VIEWS and len(call.input_metas) == 1 else False
