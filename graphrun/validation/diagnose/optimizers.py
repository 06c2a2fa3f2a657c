"""Find, by experiment, the onnxruntime optimizers that must be off for a model to be right."""

import re
from collections.abc import Callable

import numpy as np

from graphrun.validation.case import Case
from graphrun.validation.diagnose.shrink import fewest
from graphrun.validation.references.deploy import Deployer
from graphrun.validation.references.runtimes import OPTIMIZED, UNOPTIMIZED, Setting

# onnxruntime's log names its transformers, but not the rewrite rules that two of them apply.
# A rule that is missing here is still found, under the name of the transformer that holds it.
_TIDYING_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout"),
    *("ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    "NoopElimination",
)
_FUSING_RULES = (
    *("DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion"),
    *("ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "LabelEncoderFusion"),
    *("MatMul_BatchNormalization_Fusion", "ClipQuantRewrite", "ReluQuantRewrite"),
)
_TIDYING_TRANSFORMERS = ("ConstantSharing", "CommonSubexpressionElimination", "ConstantFolding")
_LOWER_LEVELS = (Setting("extended"), Setting("basic"))

# A common fault of quantized models, for which onnxruntime has an option that costs little.
EXACT_PRODUCTS = Setting(OPTIMIZED.level, switch="session.x64quantprecision")
SATURATION = (
    "on x86 CPUs without VNNI, uint8 by int8 products are added in 16 bits, which saturate. "
    "Quantizing with reduce_range=True, or with uint8 weights, prevents it."
)


def may_saturate(case: Case) -> bool:
    """Whether the case's one node has matrices of both unsigned and signed bytes to multiply."""
    values = (*case.feeds.values(), *case.graph.constants.values())
    dtypes = {x.dtype.name for x in values if isinstance(x, np.ndarray) and x.ndim > 1}
    return dtypes >= {"uint8", "int8"}


def optimizer_names(deployer: Deployer) -> list[str]:
    """Every optimizer's name, the likeliest culprits last.

    Where one optimizer only prepares the ground for another's fault, switching off either avoids
    it. So those that merely tidy up come first, and the rest in the order in which they run.
    """
    log = deployer.process.loading_log(deployer.probe())
    transformers = re.findall(r"GraphTransformer (\w+) modified", log)
    holders = [name for name in transformers if "RuleBased" in name]
    ordered = (*holders, *_TIDYING_TRANSFORMERS, *_TIDYING_RULES, *_FUSING_RULES, *transformers)
    return list(dict.fromkeys(ordered))


def workaround(candidates: list[str], is_right: Callable[[Setting], bool]) -> Setting:
    """The setting that gives up least. The model is known to be right with no optimization."""

    def suffice(names: list[str]) -> bool:
        return is_right(Setting(OPTIMIZED.level, tuple(names)))

    if suffice(candidates):
        return Setting(OPTIMIZED.level, tuple(fewest(candidates, suffice)))
    return next(filter(is_right, _LOWER_LEVELS), UNOPTIMIZED)


def session_code(setting: Setting) -> str:
    """Python that makes a session with `setting`."""
    if setting.switch:
        return f"options.add_session_config_entry({setting.switch!r}, '1')"
    if setting.disabled:
        return f"onnxruntime.InferenceSession(path, disabled_optimizers={list(setting.disabled)})"
    return f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level(setting)}"


def level(setting: Setting) -> str:
    """The member of onnxruntime's GraphOptimizationLevel."""
    return "ORT_DISABLE_ALL" if setting.level == "none" else f"ORT_ENABLE_{setting.level.upper()}"
