"""XLA's flags for models so small that nearly all the time would go into compiling them."""

from importlib import metadata

_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it no longer has
    _FLAGS.append("--xla_cpu_use_fusion_emitters=false")
XLA_FLAGS = " ".join(_FLAGS)
