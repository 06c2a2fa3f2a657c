"""How a PyTorch module is called, and that it is left as it was."""

import copy

import numpy as np
import pytest

import graphrun
from tests.validation.graphs import model, notes
from tests.validation.torch_modules import Apply, export, image, nn, torch

pytestmark = pytest.mark.filterwarnings("ignore")


class Optionals(nn.Module):
    def forward(self, x, shift=None, gain=None, unused=None):
        x = x if shift is None else x + shift
        return x.sin() if gain is None else x.sin() * gain


class KeywordOnly(nn.Module):
    def forward(self, x, *, gain):
        return x.sin() * gain


class AnyKeywords(nn.Module):
    def forward(self, **inputs):
        return inputs["x"].sin() * inputs["gain"]


class Scripted(nn.Module):
    def forward(self, x, shift: float = 0.0, gain: torch.Tensor | None = None):
        return (x + shift).sin() if gain is None else (x + shift).sin() * gain


def scaled(*names, function=lambda x, gain: x.sin() * gain):
    return export(Apply(function), image(3, 4), image(3, 4), names=names)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Optionals, ("x", "gain")),
        (Optionals, ("input", "gain")),
        (KeywordOnly, ("input", "gain")),
        (AnyKeywords, ("x", "gain")),
        (lambda: torch.jit.script(Scripted()), ("x", "gain")),
        (lambda: torch.compile(Optionals()), ("x", "gain")),
    ],
)
def test_inputs_go_to_the_arguments_of_their_names(make, names):
    assert graphrun.validate(scaled(*names), expect=make()).verdict == "agree"
    wrong = scaled(*names, function=lambda x, gain: (x + gain).sin() * 1.5)
    assert graphrun.validate(wrong, expect=make()).verdict == "differ"


def test_hooks_still_find_the_leading_arguments_by_position():
    module = Optionals()
    module.register_forward_pre_hook(lambda _, args: args[0] * 2)
    doubled = scaled("x", "gain", function=lambda x, gain: (x * 2).sin() * gain)
    assert graphrun.validate(doubled, expect=module).verdict == "agree"


def test_a_skipped_argument_is_told_from_the_results_if_the_names_do_not_tell():
    report = graphrun.validate(scaled("a", "b"), expect=Optionals())
    assert report.verdict == "agree"
    assert "`forward(a, gain=b)`" in notes(report)["arguments"].message


def test_an_input_that_the_export_ignores_is_not_passed_to_an_unused_argument():
    ignoring = model("g (float[3] a, float[3] b) => (float[3] y) { y = Sin(a) }")
    assert graphrun.validate(ignoring, expect=Optionals()).verdict == "differ"


def test_input_names_in_the_wrong_order_are_the_finding():
    class Two(nn.Module):
        def forward(self, x, gain):
            return x.sin() * gain

    [finding] = graphrun.validate(scaled("gain", "x"), expect=Two()).findings
    assert "wrong names" in finding.message and "`input_names`" in finding.remedy


def test_bfloat16_inputs_reach_the_module():
    widening = model("g (bfloat16[3] x) => (float[3] y) { y = Cast<to = 1>(x) }")
    assert graphrun.validate(widening, expect=Apply(torch.Tensor.float)).verdict == "agree"


class Stateful(nn.Module):
    """Changes its state in every way, so a second run would give another result."""

    def __init__(self):
        super().__init__()
        self.weight, self.plain = nn.Parameter(torch.ones(2)), torch.zeros(2)
        self.steps, self.cache = 0, {"keys": []}
        for name in ("assigned", "written", "grown"):
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("unset", None)
        self.register_buffer("edges", torch.eye(2).to_sparse())

    def forward(self, x):
        y = torch.sparse.mm(self.edges, x) * self.weight + self.assigned + self.written + self.plain
        y = y + self.steps + len(self.cache["keys"])
        self.assigned, self.unset, self.new = y[0], y[1], y
        self.steps += 1
        self.cache["keys"].append(y)
        for tensor in (self.written.data, self.plain, self.weight):
            tensor.add_(1)
        self.grown.resize_(3)
        self.edges.mul_(2)
        return y


@pytest.mark.parametrize(("op", "verdict"), [("Identity", "agree"), ("Sin", "differ")])
def test_a_module_is_left_as_it_was(op, verdict):
    module = Stateful()
    buffers, before = dict(module.named_buffers()), copy.deepcopy(module.state_dict())
    proto = model(f"g (float[2, 2] x) => (float[2, 2] y) {{ y = {op}(x) }}")
    assert graphrun.validate(proto, expect=module, samples=2).verdict == verdict
    torch.testing.assert_close(module.state_dict(), before)
    assert all(buffer is buffers[name] for name, buffer in module.named_buffers())
    assert (module.steps, module.cache, hasattr(module, "new")) == (0, {"keys": []}, False)
    assert not module.plain.any()


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(2))

    def forward(self, x):
        self.state = self.state + x
        return self.state


def test_a_scripted_module_gets_its_buffers_back():
    module = torch.jit.script(Streaming())
    proto = model("g (float[2] x) => (float[2] y) { y = Sin(x) }")
    assert graphrun.validate(proto, {"x": np.ones(2, "f4")}, expect=module).verdict == "differ"
    assert not module.state.any()
