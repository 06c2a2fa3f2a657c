"""What differs on Arm, Windows and macOS, as far as this machine can show it."""

import platform
import re

import pytest
from llvmlite import binding as llvm

from graphrun.kernels import cpu, jit, scheduler
from graphrun.kernels.language import FLOAT, spans
from graphrun.kernels.system import Routine

BASE = "+aes,+crc,+fp-armv8,+lse,+neon"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_CACHE", str(tmp_path / "cache"))


def arm(monkeypatch, by_llvm, flags="", by_numpy=()):
    """The target on a Neoverse V2, whose name implies SVE2 and dot products."""
    features = llvm.FeatureMap({name[1:]: True for name in by_llvm.split(",")})
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: [f"Features\t: {flags}"] if flags else [])
    monkeypatch.setattr(cpu, "_features_by_numpy", lambda: list(by_numpy))
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "neoverse-v2")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    return cpu.Cpu.with_features(*cpu._host().split("\n"))


@pytest.mark.parametrize(
    ("flags", "by_numpy", "expected"),
    [
        ("fp asimd", (), []),
        ("fp asimd asimddp", (), ["dotprod"]),
        ("fp asimd asimddp i8mm", (), ["dotprod", "i8mm"]),
        ("", ("asimd", "asimddp"), ["dotprod"]),
    ],
)
def test_arm_s_dot_products_are_used_where_the_system_has_them(
    monkeypatch, flags, by_numpy, expected
):
    target = arm(monkeypatch, BASE, flags, by_numpy)
    assert [name for name in ("dotprod", "i8mm") if target.has(name)] == expected
    assert target.byte_products == bool(expected)


def copy(source, target, count, _):
    for span in spans(count):
        target.to(FLOAT)[span] = source.to(FLOAT)[span]


@pytest.mark.parametrize("has_sve", [False, True])
def test_sve_is_used_only_where_the_system_has_it(monkeypatch, has_sve):
    target = arm(monkeypatch, BASE + ",+sve" * has_sve, "fp asimd asimddp" + " sve" * has_sve)
    listing = jit.target_machine(target).emit_assembly(jit.optimized(copy, target))
    assert bool(re.search(r"\b[zp]\d+\.[bhsd]", listing)) == has_sve


def test_without_cpuinfo_llvm_is_asked_once_for_each_machine(monkeypatch):
    asked, name = [], llvm.get_host_cpu_name
    monkeypatch.setattr(cpu, "_cpuinfo", list)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: asked.append(1) or name())
    assert cpu._host() == cpu._host() and len(asked) == 1
    monkeypatch.setattr(platform, "node", lambda: "another machine with the same home")
    assert cpu._host() and len(asked) == 2


def test_only_calls_to_and_from_windows_have_its_convention():
    text = str(jit.optimized(Routine(scheduler.serve), cpu.Cpu.at_level("avx2", "windows")))
    # A kernel returns nothing, and the system's functions return a word.
    assert set(re.findall(r"call (\w*) ?(void|i64) %", text)) == {("", "void"), ("win64cc", "i64")}
    assert "define win64cc i64 @routine" in text
