import numpy as np
import onnx
import pytest

import graphrun
from tests.formats.support import adding


def linked(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)


def moved(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return file.rename(target)


def cached(folder, model_place, data_place):
    """A snapshot whose two files lead, through the repository's blobs, to those places."""
    model = adding(np.full(500, 3, np.float32))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data")
    repository = folder / "hub/models--org--name"
    for name, place in (("model.onnx", model_place), ("data", data_place)):
        blob = repository / "blobs" / name
        if place:
            linked(blob, moved(folder / name, folder / place))
        else:
            moved(folder / name, blob)
        linked(repository / "snapshots/0123/onnx" / name, blob)
    (folder / "hub/blobs").mkdir(exist_ok=True)
    (folder / "hub/blobs/.huggingface-shared-blobs").write_text("1\n")
    return repository / "snapshots/0123/onnx/model.onnx"


@pytest.mark.parametrize("model_place", [None, "hub/blobs/aa/aaaa"])
@pytest.mark.parametrize("data_place", [None, "hub/blobs/bb/bbbb"])
def test_either_file_may_lie_in_the_shared_store(tmp_path, model_place, data_place):
    model = graphrun.load(cached(tmp_path, model_place, data_place), engine="numpy")
    assert model.run({"x": np.zeros(500)})["y"][0] == 3


@pytest.mark.parametrize("place", ["secret", "hub/token", "hub/other/bb/bbbb", "blobs/bb/bbbb"])
def test_a_link_that_leaves_the_blobs_is_refused(tmp_path, place):
    with pytest.raises(graphrun.GraphrunError, match="outside the model's folder"):
        graphrun.load(cached(tmp_path, "hub/blobs/aa/aaaa", place))
