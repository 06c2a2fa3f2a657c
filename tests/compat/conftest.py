import onnxruntime
import pytest

import graphrun


@pytest.fixture(params=[graphrun, onnxruntime], ids=lambda module: module.__name__)
def runtime(request):
    """A test that takes this shows that graphrun does what onnxruntime does."""
    return request.param
