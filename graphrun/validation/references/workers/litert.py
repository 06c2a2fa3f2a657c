"""LiteRT, on a .tflite file."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

VERSION = ai_edge_litert.__version__


def load(path: str, options: tuple[Any, ...], _: object) -> Callable[..., list[Any]]:
    """A run gives one dict of tensors by name.

    At the level `all`, those are the outputs, from XNNPACK. At `none`, they are all tensors.
    """
    keeps_all = options[0] == "none"
    resolver = (
        OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if keeps_all else OpResolverType.AUTO
    )

    def run(feeds: dict[str, Any]) -> list[Any]:
        # A new interpreter starts from the model's initial state.
        interpreter = Interpreter(
            path,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keeps_all,
        )
        ports = {port["name"]: port["index"] for port in interpreter.get_input_details()}
        for name in feeds.keys() - ports.keys():
            if outputs := _from_another_signature(interpreter, feeds):
                return [outputs]
            raise ValueError(f"it cannot be given {name!r}, which is no input of the file")
        for name, value in feeds.items():
            interpreter.resize_tensor_input(ports[name], value.shape)
        interpreter.allocate_tensors()
        for name, value in feeds.items():
            interpreter.set_tensor(ports[name], value)
        interpreter.invoke()
        found = {}
        for each in (
            interpreter.get_tensor_details if keeps_all else interpreter.get_output_details
        )():
            with suppress(ValueError):  # A tensor that holds no data.
                found[each["name"]] = np.asarray(interpreter.get_tensor(each["index"]))
        return [found]

    return run


def _from_another_signature(interpreter: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    """The outputs of the one that takes these inputs, if any. LiteRT shows no more of it."""
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        keywords = {port["name"]: word for word, port in runner.get_input_details().items()}
        if keywords.keys() == feeds.keys():
            found = runner(**{keywords[name]: value for name, value in feeds.items()})
            return {port["name"]: found[word] for word, port in runner.get_output_details().items()}
    return {}
