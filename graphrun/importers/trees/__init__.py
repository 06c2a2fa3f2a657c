"""Gradient-boosted trees: XGBoost's .json and .ubj, and LightGBM's .txt."""

import re

from graphrun.errors import GraphrunError
from graphrun.formats.storage.files import opening_text
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

_UBJSON = re.compile(rb"\{(?:L\0{7}|[iU])(?:\x07learner|\x06Config|\x05Model|\x07version)")
_XGBOOST = r'\{\s*("version"\s*:\s*\[[^]]*\]\s*,\s*)?"(learner|Config)"\s*:\s*\{'
_LIGHTGBM = r"tree\s+version=v\d"
# What dump_model writes is meant for reading, and leaves out part of the model.
_DUMPS = {
    r'\[\s*\{\s*"nodeid"|booster\[0\]:': ("XGBoost", "model.json"),
    r'\{\s*"name"\s*:\s*"tree"\s*,\s*"version"\s*:\s*"v\d': ("LightGBM", "model.txt"),
}


def recognizes(file: ModelFile) -> bool:
    start = opening_text(file.data)
    patterns = _XGBOOST, _LIGHTGBM, *_DUMPS
    return bool(_UBJSON.match(file.data)) or any(re.match(each, start) for each in patterns)


def read(file: ModelFile, request: Request) -> Program:
    from graphrun.importers.trees import lightgbm, xgboost
    from graphrun.importers.trees.graph import imported

    start = opening_text(file.data)
    for pattern, (system, name) in _DUMPS.items():
        if re.match(pattern, start):
            raise GraphrunError(
                f"it is what {system}'s dump_model writes, which {system} cannot load either. "
                f"Save the model with booster.save_model({name!r})."
            )
    if re.match(_LIGHTGBM, start):
        return imported(lightgbm.read_booster(file.data), request)
    return imported(xgboost.read_booster(file.data, bool(_UBJSON.match(file.data))), request)
