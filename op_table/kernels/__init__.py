"""Quantized matmuls for x86-64 CPUs, JIT-compiled with LLVM. docs/kernels.md describes the design."""
