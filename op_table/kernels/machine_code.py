"""Compiles LLVM IR for this CPU, and loads the result."""

__lazy_modules__ = ["llvmlite.binding"]  # it loads LLVM, which takes 70 ms

from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

# Returns the object file for a key, which it may have stored, or may get from the function.
type ObjectCache = Callable[[object, Callable[[], bytes]], bytes]

_object_cache: ObjectCache | None = None


class MachineCode:
    """The functions that `build_module(module, *arguments)` defines. It must outlive every call to them."""

    def __init__(self, build_module: Callable[..., None], *arguments: object) -> None:
        def compile_object() -> bytes:
            build_module(module := ir.Module(), *arguments)
            optimized, machine = optimize_module(module)
            return machine.emit_object(optimized)

        host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), llvm.get_process_triple()
        key = build_module.__name__, repr(arguments), host, llvmlite.__version__
        object_file = _object_cache(key, compile_object) if _object_cache else compile_object()
        # False is the default on x86-64. Without it, llvmlite queries WMI on Windows, which aborts under Wine 8.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(), use_lmm=False)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()

    def get_address(self, function_name: str) -> int:
        if not (address := self._engine.get_function_address(function_name)):
            raise RuntimeError(f"the machine code has no function {function_name}")
        return address


def set_object_cache(object_cache: ObjectCache | None) -> None:
    """The setting is global, since all models of a process share the machine code."""
    global _object_cache
    _object_cache = object_cache


def define_symbol(name: str, address: int) -> None:
    """Let all later machine code refer to `name`. An object file then has no address of this process."""
    llvm.add_symbol(name, address)


def get_host_features() -> set[str]:
    """Return the x86-64 features of this CPU, as LLVM names them. Any other architecture has none."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return set()
    return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}


def optimize_module(module: ir.Module, cpu_name: str | None = None) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Return the optimized module and its target, which is the host unless LLVM's `cpu_name` is given."""
    machine = _create_target_machine(cpu_name)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())  # an LLVM context is not thread-safe
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    # The code is already vectorized and unrolled, so the lowest level suffices and compiles fastest.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    passes.getModulePassManager().run(parsed, passes)
    return parsed, machine


def _create_target_machine(cpu_name: str | None = None) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = "" if cpu_name else llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu_name or llvm.get_host_cpu_name(), features, opt=2, jit=True)
