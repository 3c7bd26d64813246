import os

# The assembler comes last, and changes no figure that these tests read.
os.environ["XLA_FLAGS"] += " --xla_gpu_disable_gpuasm_optimizations=true"
