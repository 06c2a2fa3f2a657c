"""The wide zoo: 43 models of many kinds, with real widths but few layers. Nothing is downloaded."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module

from deployed import in_dynamic_int8, in_int8
from sources import Workload

# Each name is a function in the module of its family.
FAMILIES = {
    "detection": "yolo yolo_nms roi_head deeplab depth_anything",
    "vision": "shufflenet convnext_v2 swin_v2 siglip",
    "generation": "diffusion_unet diffusion_transformer super_resolution style_transfer unet_3d",
    "audio": "conformer hifigan encodec speaker_embedder log_mel",
    "text": "modernbert qwen3 mixture_of_experts bilstm_tagger",
    "features": "dlrm graph_network policy",
    "tabular": "xgboost lightgbm one_hot tfidf svm gaussian_process",
}
QDQ_OPS = ["Add", "Conv", "Gemm", "MatMul", "MaxPool", "Mul", "Resize", "Sigmoid"]

Form = Callable[[Workload], Workload]


def first_rows(count: int, source: Workload) -> Workload:
    return replace(source, feeds={name: rows[:count] for name, rows in source.feeds.items()})


def forms(name: str) -> dict[str, Form]:
    """The forms in which a model is in the zoo, by the suffix that each adds to its name."""
    as_it_is: dict[str, Form] = {"": lambda source: source}
    match name:
        case "yolo" | "siglip":
            return as_it_is | {"_qdq_int8": partial(in_int8, op_types=QDQ_OPS)}
        case "modernbert" | "conformer" | "bilstm_tagger":
            return as_it_is | {"_dynamic_int8": in_dynamic_int8}
        case "xgboost" | "lightgbm" | "one_hot":
            return {f"_b{count}": partial(first_rows, count) for count in (1, 10000)}
        case "tfidf" | "svm" | "gaussian_process":
            return {f"_b{count}": partial(first_rows, count) for count in (1, 1000)}
    return as_it_is


@lru_cache(1)  # A model's forms are made one after the other.
def original(family: str, name: str) -> Workload:
    maker = getattr(import_module(f"wide.{family}"), name)
    if family != "tabular":
        import_module("torch").manual_seed(0)
    return maker()


def made(family: str, name: str, form: Form) -> Workload:
    return form(original(family, name))


WIDE: dict[str, Callable[[], Workload]] = {
    name + suffix: partial(made, family, name, form)
    for family, names in FAMILIES.items()
    for name in names.split()
    for suffix, form in forms(name).items()
}
