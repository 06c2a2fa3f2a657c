"""Compiles kernels to machine code with LLVM. Equal ones are compiled once, and kept on disk."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from graphrun.kernels import cache as disk
from graphrun.kernels import loader
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import INT, Pointer, Value
from graphrun.kernels.language.emitter import WORD, emit, new_function, system_convention
from graphrun.kernels.linker import linked
from graphrun.kernels.system import Routine
from graphrun.kernels.task import Variant, write_kernel
from graphrun.limits import check_deadline

# The last is called as a kernel is, but has no block of matrices and takes the four raw parameters.
Compilable = Variant | Routine | Callable[[Pointer, Pointer, Value, Pointer], None]

# LLVM would turn short loops into calls of memset and memcpy. Windows has no red zone, and wants
# each page of a large stack frame touched in turn.
_ATTRIBUTES = 'nounwind noredzone "no-builtins" "probe-stack"="inline-asm"'


_keys: dict[object, str] = {}


def key_of(kernel: object, cpu: Cpu) -> str:
    """Return a kernel's cache key."""
    if (key := _keys.get((kernel, cpu))) is None:
        key = _keys[kernel, cpu] = disk.kernel_key(_stable_repr(kernel), cpu)
    return key


def compiled(kernel: Compilable, cpu: Cpu) -> str:
    """Make sure that `loader` has a kernel's code, without loading it, and return its key."""
    if loader.code(key := key_of(kernel, cpu)) is None:
        loader.keep(key, cached_code(kernel, cpu, key))
    return key


def code_of(kernel: Compilable, cpu: Cpu) -> bytes:
    """Return a kernel's machine code."""
    return cached_code(kernel, cpu, key_of(kernel, cpu))


def cached_code(kernel: Compilable, cpu: Cpu, key: str) -> bytes:
    """Return a kernel's machine code from the cache, compiling it first if it is not there."""
    if (code := disk.read(key)) is None:
        check_deadline()
        disk.write(key, code := machine_code(kernel, cpu))
    return code


def machine_code(kernel: Compilable, cpu: Cpu) -> bytes:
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


def optimized(kernel: Compilable, cpu: Cpu) -> Any:
    """Emit a kernel as an LLVM module, and run the few passes that it needs."""
    function = _routine(kernel, cpu) if isinstance(kernel, Routine) else _kernel(kernel, cpu)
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


def _kernel(kernel: Variant | Callable[..., None], cpu: Cpu) -> Any:
    with new_function("kernel", cpu) as function:
        words, fault, task, scratch = function.args
        given = Pointer(words, INT), Pointer(fault, INT), Value(task, INT), Pointer(scratch, INT)
        write_kernel(kernel, *given) if isinstance(kernel, Variant) else kernel(*given)
    return function


def _routine(routine: Routine, cpu: Cpu) -> Any:
    signature = ir.FunctionType(WORD, [WORD] * routine.function.__code__.co_argcount)
    with new_function("routine", cpu, signature) as function:
        function.calling_convention = system_convention()
        result = routine.function(*[Value(word, INT) for word in function.args])
        emit().ret(result.ir)
    return function


def _stable_repr(part: object) -> str:
    """Return a `repr` that is the same in every process."""
    if isinstance(part, tuple):
        return f"({' '.join(map(_stable_repr, part))})"
    name = getattr(part, "__qualname__", None)
    assert name is None or "<" not in name, f"{name} has no lasting name to be cached under"
    return repr(part) if name is None else f"{part.__module__}.{name}"
