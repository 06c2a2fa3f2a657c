"""Exports of small PyTorch modules. `export_bugs.py` does the same on real models."""

import copy

import numpy as np
import onnx
import pytest

import graphrun
from tests.validation.graphs import notes
from tests.validation.torch_modules import (
    Apply,
    Switch,
    blamed,
    both_exporters,
    export,
    image,
    network,
    nn,
    torch,
)

functional = nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")


@both_exporters
def test_a_right_export_raises_no_alarm(dynamo):
    report = graphrun.validate(export(network(), image(), dynamo=dynamo), expect=network())
    assert report.verdict == "agree"
    assert (report.outputs[0].top1, report.outputs[0].cosine) == pytest.approx((1, 1))


@both_exporters
def test_each_module_with_other_weights_is_named_though_it_was_folded(dynamo):
    other = network()
    with torch.no_grad():
        other[0].conv2.weight.mul_(1.1)
        other[1].bn1.running_mean.add_(0.1)
        other[5].weight.normal_()
    found = blamed(export(other, image(), dynamo=dynamo), network(), image())
    assert found == [(name, "it has other weights.") for name in ("0.conv2", "1.bn1", "5")]


@pytest.mark.parametrize(
    ("exported", "meant", "cause"),
    [
        (nn.Softplus(1), nn.Softplus(2), ""),
        (nn.Hardtanh(0, 0.5), nn.Hardtanh(0, 0.25), "`max_val`"),
        (nn.GELU("tanh"), nn.GELU(), "`approximate`"),
        (nn.Softmax(1), nn.Softmax(3), "`dim`"),
        (nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False), "`count_include"),
        (nn.Sigmoid(), nn.Tanh(), ""),
        (nn.Sigmoid(), nn.Identity(), "does more"),
        (nn.Identity(), nn.Sigmoid(), "leaves out"),
        (Apply(lambda x: x.transpose(2, 3)), nn.Identity(), "does more"),
        (nn.Identity(), Apply(lambda x: x.transpose(2, 3)), "leaves out"),
        (Apply(lambda x: x.flip(2)), Apply(lambda x: x.flip(3)), ""),
    ],
)
def test_another_op_or_attribute_is_blamed_on_its_module(exported, meant, cause):
    [(module, words)] = blamed(export(network(exported), image()), network(meant), image())
    assert (module, cause in words) == ("1.extra", True)


def test_sites_of_one_cause_share_a_finding():
    def build(approximate):
        net = network()
        for block in net[:3]:
            block.extra = nn.GELU(approximate)
        return net

    report = graphrun.validate(export(build("tanh"), image()), expect=build("none"))
    [finding] = report.findings
    assert finding.module == "0.extra"
    assert "2 more modules: '1.extra' and '2.extra'" in finding.details[-1]


@pytest.mark.parametrize(("traced", "given"), [(0, 9), (9, 0)])
@pytest.mark.parametrize(
    "gate",
    [
        Switch,
        lambda: Apply(lambda x: x * 0.5 if x.mean() > 1.5 else x),
        lambda: Apply(lambda x: x.sin() if x.mean().item() > 1.5 else x.cos()),
    ],
)
def test_a_traced_branch_is_blamed_on_the_module_that_takes_it(gate, traced, given):
    module = nn.Sequential(nn.Tanhshrink(), gate(), network()).eval()
    model = export(module, image(mean=traced))
    assert blamed(model, module, image(mean=traced)) == []
    [(name, words)] = blamed(model, module, image(mean=given))
    assert (name, "branch" in words) == ("1", True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.reshape(len(x), 4, 8, 8), (2, 4, 8, 8)),
        (lambda x: x / int(x.shape[2]), (1, 4, 6, 8)),
        (lambda x: functional.interpolate(x.sin(), (int(x.shape[2]), 8)), (1, 4, 6, 8)),
        (lambda x: x + torch.linspace(0, 1, int(x.shape[3])), (1, 4, 8, 6)),
    ],
)
def test_a_traced_size_is_named_even_if_the_export_fails(function, shape):
    module = network(Apply(function))
    found = blamed(export(module, image(), free=(0, 2, 3)), module, image(*shape))
    assert found == [("1.extra", "a size was fixed by tracing.")]


def test_a_module_in_training_mode_is_named_and_left_as_it_was():
    module = network().train()
    before = copy.deepcopy(module.state_dict())
    assert blamed(export(network(), image()), module, image()) == [("0.bn1", "training mode.")]
    assert module.training
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())


def test_the_callers_inference_mode_changes_nothing():
    model, module = export(network(nn.Sigmoid()), image()), network(nn.SiLU(inplace=True))
    with torch.inference_mode():
        assert blamed(model, module, image()) == [("1.extra", "")]


def test_a_mask_that_the_export_never_reads_is_named():
    masked = Apply(lambda x, mask: (x + mask).softmax(-1))
    proto = onnx.load_from_string(export(masked, image(), image()))
    proto.graph.node[0].op_type = "Identity"
    del proto.graph.node[0].input[1]
    [finding] = graphrun.validate(proto, expect=masked).findings
    assert "'mask', which the export never reads" in finding.details[0]


def test_a_fault_in_the_root_has_an_empty_name():
    found = blamed(
        export(Apply(lambda x: x.sin() * 2), image()), Apply(lambda x: x.sin() * 3), image()
    )
    assert found == [("", "the operand of mul differs.")]


def test_results_are_paired_with_outputs_even_if_some_are_left_out():
    model = export(Apply(lambda x: x.cos()), image())
    module = Apply(lambda x: {"a": x.sin(), "b": (None, x.cos())})
    report = graphrun.validate(model, expect=module)
    assert (report.verdict, notes(report)) == ("agree", {})


def test_outputs_in_another_order_differ():
    model = export(Apply(lambda x: (x.cos(), x.sin())), image())
    assert [name for name, _ in blamed(model, Apply(lambda x: (x.sin(), x.cos())), image())] == [""]


def test_an_attention_layer_of_torchs_own():
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()

    other, x = build(), image(2, 5, 8)
    assert blamed(export(other, x), build(), x) == []
    other.layers[1].norm1.eps = 0.01
    assert blamed(export(other, x), build(), x) == [("layers.1.norm1", "`eps` differs.")]


def test_a_scripted_submodule_is_blamed_as_a_whole():
    scripted = torch.jit.script(nn.Sequential(nn.Tanh(), nn.Sigmoid()))
    assert (
        blamed(export(network(nn.Sigmoid()), image()), network(scripted), image())[0][0]
        == "1.extra"
    )


def test_a_module_that_fails_is_one_clear_error():
    with pytest.raises(graphrun.GraphrunError, match=r"fails when it is called as `forward\(x\)`"):
        graphrun.validate(export(network(), image()), expect=Apply(lambda x, y: np.add(x, y)))


class MaskedBlock(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.qkv, self.down, self.masked, self.gain = nn.Linear(8, 24), nn.Linear(8, 8), masked, 1.0

    def forward(self, h):
        q, k, v = self.qkv(h).chunk(3, -1)
        h = h + self.masked(q @ k.transpose(1, 2) / 3).softmax(-1) @ v
        return h + self.down(h.tanh()) * self.gain


PADDING = torch.arange(6) >= torch.tensor([[[5]], [[2]]])


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores: scores + PADDING * -1e4,
        lambda scores: scores + PADDING * -100.0,
        lambda scores: scores.masked_fill(PADDING, -1e9) + torch.ones(6, 6).triu(1) * -1e4,
        lambda scores: scores + 300,
    ],
)
def test_large_numbers_in_a_later_block_do_not_clear_the_faulty_one(masked):
    torch.manual_seed(0)
    module = nn.Sequential(*(MaskedBlock(masked) for _ in range(3)))
    faulty, x = copy.deepcopy(module), image(2, 6, 8)
    faulty[1].gain = 1.002
    assert [name for name, _ in blamed(export(faulty, x), module, x)] == ["1"]


def test_an_encoder_with_padding_is_compared_without_its_fast_path():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    module = Apply(lambda x, mask: encoder(x, src_key_padding_mask=mask))
    module.encoder, inputs = encoder, (image(2, 6, 8), PADDING[:, 0])
    model = export(module.eval(), *inputs)
    feeds = {"x": inputs[0].numpy(), "mask": inputs[1].numpy()}
    report = graphrun.validate(model, feeds, expect=module)
    assert (report.verdict, list(notes(report))) == ("agree", ["fast path"])
    assert torch.backends.mha.get_fastpath_enabled()

    # The padded positions are still compared: a fault that shows only there is found.
    blanked = Apply(lambda x, mask: module(x, mask) * ~mask[..., None])
    blanked.module = module
    assert (
        graphrun.validate(export(blanked.eval(), *inputs), feeds, expect=module).verdict == "differ"
    )
    encoder.layers[1].norm1.eps = 0.01
    [finding] = graphrun.validate(model, feeds, expect=module).findings
    assert finding.module == "encoder.layers.1.norm1"


class Float8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.linspace(0.5, 4, 8).to(torch.float8_e4m3fn))

    def forward(self, x):
        return x * self.weight.float()


@pytest.mark.parametrize(
    ("exported", "meant"),
    [
        (Apply(lambda x: x * Float8().weight.float().detach()), Float8()),
        (nn.Tanh(), Apply(torch.vmap(nn.Tanh()))),
        (Apply(torch.cos), Apply(torch.func.grad(lambda x: x.sin().sum()))),
        (nn.Tanh(), Apply(lambda x: torch.cond(x.sum() > -1e9, torch.tanh, torch.cos, (x,)))),
        (nn.Tanh(), Apply(lambda x: x.tanh().reshape(x.to("meta").shape))),
    ],
    ids=["float8", "vmap", "grad", "cond", "meta"],
)
def test_the_recorder_follows_float8_weights_and_transforms(exported, meant):
    module, faulty = network(meant), network(exported)
    faulty[2].extra = nn.Sigmoid()
    assert [name for name, _ in blamed(export(faulty, image()), module, image())] == ["2.extra"]
    faulty = network(nn.Sigmoid())
    assert [name for name, _ in blamed(export(faulty, image()), module, image())] == ["1.extra"]


def reads_raw_bits(x):
    torch.empty(1, dtype=torch.bits8)
    return x.sin()


def hides_its_errors(x):
    try:
        return reads_raw_bits(x)
    except Exception:
        return x


@pytest.mark.parametrize("function", [reads_raw_bits, hides_its_errors])
def test_a_failure_of_the_recorder_is_not_blamed_on_the_module(function):
    report = graphrun.validate(export(nn.Tanh(), image()), expect=Apply(function))
    [finding] = report.findings
    assert finding.module is None and finding.worst_elements
    assert "graphrun cannot say where" in finding.message and "fails" not in str(report)


@both_exporters
def test_only_a_traced_export_gets_advice_on_tracing(dynamo):
    def checked(x):
        return x.sin() if x.isfinite().all() else x

    report = graphrun.validate(export(nn.Tanh(), image(), dynamo=dynamo), expect=Apply(checked))
    assert report.verdict == "differ"
    assert ("tracing" in str(report).lower()) == (not dynamo)


def test_an_exported_program_serves_as_the_module():
    program = torch.export.export(network(nn.Tanh()), (image(),))
    assert blamed(export(network(nn.Tanh()), image()), program, image()) == []
    [(name, _)] = blamed(export(network(nn.Sigmoid()), image()), program, image())
    assert name == "1.extra"


def test_an_error_that_sensitivity_could_excuse_is_judged_step_by_step():
    """Scores near -10,000 are rounded to 0.001, which moves the output more than the bug does."""
    torch.manual_seed(0)
    module = nn.Sequential(*(MaskedBlock(lambda scores: scores - 1e4) for _ in range(3)))
    faulty, x = copy.deepcopy(module), image(8, 16, 8)
    assert graphrun.validate(export(faulty, x), {"x": x.numpy()}, expect=module).verdict == "agree"
    faulty[1].gain = 1.0003
    assert [name for name, _ in blamed(export(faulty, x), module, x)] == ["1"]


def test_an_output_that_the_module_does_not_give_is_unchecked():
    model = export(Apply(lambda x: (x.cos(), x.sin())), image())
    assert graphrun.validate(model, expect=Apply(torch.sin)).verdict == "incomplete"
