"""Generates the programs that the contract allows, and a few that it refuses."""

from typing import NamedTuple

from hypothesis import strategies as st

from oracle import reference

BLOCKS = [
    *["jit", "checkpoint", "scan", "scan of a stack", "atomic", "atomic", "grad", "grad"],
    *["jax.jit", "jax.checkpoint", "lax.scan", "lax.while", "lax.cond", "lax.cond", "jax.grad"],
    *["jvp", "vjp", "jacfwd", "jacrev", "hessian"],
    *reference.MAPS,
]
OUTERMOST = ["eager", "grad", "jit", "jax.jit"]


class Place(NamedTuple):
    """What the blocks around a statement allow there."""

    depth: int = reference.DEPTH
    writable: tuple = (*reference.SHARED, "own", "rng")
    in_map: bool = False
    derivatives: tuple = ()
    in_ours: bool = False
    # JAX's own transforms since the last of ours. They cannot take a cell through every branch.
    bare: tuple = ()
    careless: bool = False  # It may write anything in a map.

    def allowed(self, kind):
        """The block, or the nearest one that may stand here."""
        if self.derivatives and kind in reference.DERIVATIVES:
            return f"{kind} unused"
        if kind == "lax.while" and set(self.derivatives) - set(reference.FORWARD):
            kind = "lax.scan"  # JAX has no reverse `while`.
        if "jax.vmap" in self.bare or "jax.grad" in self.bare[:-1]:
            kind = {"lax.while": "scan", "lax.cond": "atomic"}.get(kind, kind)
        return "while on a cell" if kind == "lax.while" and self.in_ours else kind

    def inside(self, kind):
        transform = kind.split()[0]
        writable, is_map = self.writable, transform in ("vmap", "smap")
        if is_map and not self.careless:
            writable = tuple(name for name in writable if name in ("total", "mean", "rng"))
        if kind.endswith("stack"):
            writable = (*(n for n in writable if n != "own"), *["own"] * ("cell" in self.writable))
        if transform == "jax.grad":
            writable = tuple(name for name in writable if name in (*reference.STATES, "rng"))
        is_ours = not kind.startswith(("jax.", "lax.", "while", "lmap", "eager"))
        return self._replace(
            depth=self.depth - 1,
            writable=() if kind == "jax.vmap" else writable,
            in_map=self.in_map or (is_map and not self.careless),
            derivatives=self.derivatives + (transform,) * (transform in reference.DERIVATIVES),
            in_ours=self.in_ours or is_ours,
            bare=() if is_ours else (*self.bare, transform),
        )


@st.composite
def cases(draw, careless=False):
    """The outermost transform, and a program to run under it."""
    outer = draw(st.sampled_from(OUTERMOST))
    place = Place(careless=careless).inside(outer)._replace(depth=reference.DEPTH)
    return outer, draw(_programs(place, draw(st.sampled_from([2, 1, 3, 2, 4]))))


@st.composite
def _programs(draw, place, nesting):
    """Accesses around blocks, one of which is nested `nesting` deep."""
    program = draw(st.lists(_accesses(place), min_size=0 if nesting else 1, max_size=2))
    for deep in [nesting, *draw(st.sampled_from([[], [], [], [1]]))] if nesting else ():
        kind, option = place.allowed(draw(st.sampled_from(BLOCKS))), draw(st.integers(0, 2))
        body = draw(_programs(place.inside(kind), deep - 1))
        spoilable = [name for name in place.writable if name in ("param", "state", "mean")]
        if kind == "atomic" and option == 2 and spoilable:
            body.append(("spoil", draw(st.sampled_from(spoilable))))
        program.insert(draw(st.integers(0, len(program))), (kind, option, body))
    return program


@st.composite
def _accesses(draw, place):
    kind = draw(st.sampled_from(["add", "swap", "get", "set", "draw"]))
    if kind == "draw" and "rng" in place.writable:
        return (kind,)
    barred = ["rng", *["total"] * (place.in_map and kind != "add")]
    names = [name for name in place.writable if name not in barred]
    if kind in ("get", "draw") or not names:
        kind, names = "get", [*reference.SHARED, "own"]
    indices = [name for name in reference.INDICES if name != "repeated" or kind in ("get", "add")]
    return kind, draw(st.sampled_from(names)), draw(st.sampled_from(indices))
