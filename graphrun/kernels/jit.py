"""Compiles kernels to machine code with LLVM. Equal ones are compiled once, and kept on disk."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding as llvm

from graphrun.kernels import cache as disk
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import INT, Pointer, Value
from graphrun.kernels.language.emitter import new_function, system_convention
from graphrun.kernels.linker import linked
from graphrun.kernels.task import Variant, write_kernel
from graphrun.limits import check_deadline

# A function that Python calls. It has no block of matrices, and takes the four raw parameters.
Routine = Callable[[Pointer, Pointer, Value, Pointer], None]

# LLVM would turn short loops into calls of memset and memcpy. Windows has no red zone, and wants
# each page of a large stack frame touched in turn.
_ATTRIBUTES = 'nounwind noredzone "no-builtins" "probe-stack"="inline-asm"'


_keys: dict[object, str] = {}


def key_of(kernel: object, cpu: Cpu) -> str:
    """Return a kernel's cache key."""
    if (key := _keys.get((kernel, cpu))) is None:
        key = _keys[kernel, cpu] = disk.kernel_key(_stable_repr(kernel), cpu)
    return key


def compiled(kernel: Variant | Routine, cpu: Cpu) -> str:
    """Make sure that a kernel is loaded, and return its key for `loader.address`."""
    if loader.address(key := key_of(kernel, cpu)) is None:
        loader.load(key, cached_code(kernel, cpu, key))
    return key


def cached_code(kernel: Variant | Routine, cpu: Cpu, key: str) -> bytes:
    """Return a kernel's machine code from the cache, compiling it first if it is not there."""
    if (code := disk.read(key)) is None:
        check_deadline()
        disk.write(key, code := machine_code(kernel, cpu))
    return code


def machine_code(kernel: Variant | Routine, cpu: Cpu) -> bytes:
    """Compile and link a kernel."""
    return linked(target_machine(cpu).emit_object(optimized(kernel, cpu)))


@cache
def target_machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # Apple and Windows keep that register for themselves.
    features = cpu.features if cpu.is_x86 else f"{cpu.features},+reserve-x18".lstrip(",")
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu.name, features, opt=2, reloc="pic", codemodel="small"
    )


def optimized(kernel: Variant | Routine, cpu: Cpu) -> Any:
    """Emit a kernel as an LLVM module, and run the few passes that it needs."""
    with new_function("kernel", cpu) as function:
        words, fault, task, scratch = function.args
        given = Pointer(words, INT), Pointer(fault, INT), Value(task, INT), Pointer(scratch, INT)
        if isinstance(kernel, Variant):
            write_kernel(kernel, *given)
        else:
            function.calling_convention = system_convention()
            kernel(*given)
    module = llvm.parse_assembly(str(function.module).replace("nounwind", _ATTRIBUTES))
    machine = target_machine(cpu)
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels are unrolled and vectorized as written. With all of LLVM's passes they run no faster.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _stable_repr(part: object) -> str:
    """Return a `repr` that is the same in every process."""
    if isinstance(part, tuple):
        return f"({' '.join(map(_stable_repr, part))})"
    name = getattr(part, "__qualname__", None)
    assert name is None or "<" not in name, f"{name} has no lasting name to be cached under"
    return repr(part) if name is None else f"{part.__module__}.{name}"
