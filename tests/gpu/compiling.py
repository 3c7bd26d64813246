"""Devices that only compile, and a count of what XLA's GPU compiler made for them. Nothing runs."""

import collections
import functools
import math
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType
from support import ROOT

import cellax as cx

H100 = (ROOT / "examples/h100.txtpb").read_text()
COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
# Products by cuBLAS compile sooner than by Triton, but add a workspace of 32 MiB.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}


@functools.cache
def devices(count):
    """Raises if JAX has no CUDA plugin, so that these tests fail and are never skipped."""
    found = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology=f"1x1x{count}"
    )
    return np.array(found.devices)


def gpus(count=1, kind=AxisType.Auto):
    """A mesh of H100s along the axis "d"."""
    return jax.sharding.Mesh(devices(count), ("d",), (kind,))


def on_gpus(count=1, *spec):
    return jax.NamedSharding(gpus(count), jax.P(*spec))


def lazy_on(sharding, factory, slots=None):
    """What `factory()` gives, with every cell on `sharding`, and any slots on `slots`."""
    return cx.lazy(factory, lambda *_: sharding, slots=slots and (lambda *_: slots))


def array_on(sharding, *shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def compiled(fn, *args, jit=cx.jit, flags=None, **options):
    """Compiles `jit(fn, **options)` for the arguments, with XLA's `flags`."""
    with tempfile.TemporaryDirectory() as folder:
        step = jit(fn, compiler_options={"xla_dump_to": folder, **(flags or {})}, **options)
        executable = step.lower(*args).compile()
        # A program has a second dump, which sorts later, if XLA has formed command buffers.
        paths = sorted(Path(folder).glob("*.thunk_sequence*"))
        dumps = {path.name.split(".")[0]: path.read_text() for path in paths}
    return Made(executable, list(dumps.values()))


class Made:
    """What the compiler made of one step. Sizes are in bytes, on each device."""

    def __init__(self, executable, dumps):
        self.memory, self._dumps = executable.memory_analysis(), dumps
        self.temporaries = self.memory.temp_size_in_bytes
        self.donated = self.memory.alias_size_in_bytes
        self.text = executable.as_text()  # The optimised HLO.
        self.results = len(jax.tree.leaves(executable.output_shardings))
        self.results_in_place = self.text.partition("\n")[0].count("-alias)")

    @functools.cached_property
    def thunks(self):
        """The kind of each thing that the runtime launches, and the kinds of those around it."""
        (dump,) = self._dumps  # This fails under `memory=`, which compiles several programs.
        found, around = [], {}
        for indent, kind in re.findall(r"^( *)\d+: k(\w+)", dump, re.MULTILINE):
            around = {depth: outer for depth, outer in around.items() if depth < len(indent)}
            found.append((kind, list(around.values())))
            around[len(indent)] = kind
        assert found, dump
        return found

    @property
    def kernels(self):
        """Those in a loop count once, and those of every branch count."""
        is_kernel = re.compile(r"\w*Kernel|\w*Gemm|CublasLt\w+|CuDnn|CustomCall").fullmatch
        return sum(bool(is_kernel(kind)) for kind, _ in self.thunks)

    @property
    def host_waits(self):
        """The places where the host must wait for a value from the device before it goes on.

        Those are a branch outside every command buffer, a loop of unknown length, and a callback.
        """
        branches = [around for kind, around in self.thunks if kind == "Conditional"]
        return (
            sum("CommandBuffer" not in around for around in branches)
            + sum("known_trip_count" not in line for line in self.lines_of("while"))
            + sum("python_gpu_callback" in line for line in self.lines_of("custom-call"))
        )

    @property
    def collectives(self):
        """How many there are of each kind, after XLA has merged what it can."""
        return collections.Counter(re.findall(rf" ({COLLECTIVES})(?:-start)?\(", self.text))

    @property
    def copies(self):
        """The entries of each array that is copied, largest first."""
        shapes = (re.search(r"= \(*\w+\[([\d,]*)\]", line)[1] for line in self.lines_of("copy"))
        sizes = (math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
        return sorted(sizes, reverse=True)

    def lines_of(self, operation):
        """The HLO's instructions of one kind, such as "copy", also those inside fusions."""
        return re.findall(rf"^.* = .* {operation}(?:-start)?\(.*$", self.text, re.MULTILINE)
