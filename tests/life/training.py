"""The reference's training step, by a gradient in closed form and Optax. No cellax here either."""

import contextlib
import dataclasses

import jax
import numpy as np
import optax

from life.reference import Variable, all_places, first_places, rebuilt, saved, settings, variables

# Each use of a `Param` adds CURVATURE / 2 * (w - x) ** 2 to the loss.
CURVATURE = 0.25


@contextlib.contextmanager
def _plain_jax():
    with jax.set_mesh(None), jax.disable_jit(False):
        yield


class Optimizer(dict):
    """Its items are the slots. `rows` has the variable and the index of each array that tx sees."""

    def __init__(self, params, tx, unstack):
        self.rows = {
            name: (place.variable, index)
            for place in params
            for name, index in (place.rows() if unstack else {place.path: ()}).items()
        }
        self.init_fn, self.update_fn = tx.init, jax.jit(tx.update)
        leaves, self.structure = jax.tree.flatten_with_path(self.first_state())
        self.leaders = {}
        for keys, leaf in leaves:
            slot = Variable("slot", np.asarray(leaf))
            self["state." + jax.tree_util.keystr(keys, simple=True, separator=".")] = slot
            name = getattr(keys[-1], "key", None)
            if name in self.rows:
                self.leaders[slot] = self.rows[name][0]
                follow(slot, self.leaders[slot])

    def first_state(self):
        with _plain_jax():
            return jax.device_get(self.init_fn(self.shown(lambda variable: variable.value)))

    def reset(self):
        for (path, slot), value in zip(
            self.items(), jax.tree.leaves(self.first_state()), strict=True
        ):
            if "hyperparams" not in path.split("."):
                slot.value = np.asarray(value, slot.value.dtype)

    def restart(self, loaded):
        self.reset()

    def uses(self, variable):
        return any(param is variable for param, _ in self.rows.values())

    def shown(self, array_of):
        return {name: array_of(variable)[index] for name, (variable, index) in self.rows.items()}

    def step(self, grads):
        params = self.shown(lambda variable: variable.value)
        state = self.structure.unflatten([slot.value for slot in self.values()])
        with _plain_jax():
            updates, state = jax.device_get(self.update_fn(self.shown(grads.get), state, params))
        for name, (variable, index) in self.rows.items():
            variable.value = variable.value.copy()
            variable.value[index] += updates[name].astype(variable.value.dtype)
        for slot, value in zip(self.values(), jax.tree.leaves(state), strict=True):
            slot.value = np.asarray(value, slot.value.dtype)


class SlowCopy(dict):
    """Its items are the kept variables, under the source's paths. The source may be one too."""

    def __init__(self, source, rate, every):
        self.rate, self.every, self.leaders = rate, every, {}
        self.inner = source if isinstance(source, SlowCopy) else None
        self.model = self.inner.model if self.inner else rebuilt(source)
        for path, variable in saved(source).items():
            if variable.kind != "Rng":
                value = variable.value.astype(np.float32) if variable.is_float else variable.value
                self[path] = dataclasses.replace(variable, kind="slot", value=value, placed=False)
                self.leaders[self[path]] = variable
        if every > 1:
            self["_phase"] = Variable("slot", np.zeros((), np.int32))

    def kept(self):
        """For each variable of the model that it follows, its own."""
        own = {source: slot for slot, source in self.leaders.items()}
        return {v: own[slot] for v, slot in self.inner.kept().items()} if self.inner else own

    def uses(self, variable):
        return variable in self.kept()

    def as_read(self):
        """The model's structure and dtypes, with the kept values."""
        kept = self.kept()
        return rebuilt(
            self.model,
            lambda v: dataclasses.replace(v, value=kept.get(v, v).value, read_as=v.value.dtype),
        )

    def restart(self, loaded):
        """Starts from its source as that is now, but for the variables that were `loaded`."""
        if self.inner:
            self.inner.restart(loaded)
        for slot, source in self.leaders.items():
            if slot not in loaded:
                slot.value = source.value.astype(slot.value.dtype)

    def step(self, grads):
        phase = self["_phase"].value if self.every > 1 else 0
        for slot, source in self.leaders.items() if phase == 0 else ():
            new = source.value.astype(slot.value.dtype)
            if slot.is_float:
                new = np.asarray(slot.value + self.rate * (new - slot.value))
            slot.value = new
        if self.every > 1:
            self["_phase"].value = np.asarray((phase + 1) % self.every)


def follow(slot, leader):
    """A slot is split as its parameter, or as one member of it."""
    slot.spec = leader.spec[len(leader.shape) - len(slot.shape) :]


def followers(tree):
    """The optimiser and the slow copies, in the order in which a step updates them."""
    return {name: node for name, node in tree.items() if isinstance(node, Optimizer | SlowCopy)}


def slow_copies(tree):
    return {name: node for name, node in tree.items() if isinstance(node, SlowCopy)}


def leaders(tree):
    """For each slot that goes with another variable, that variable."""
    return {slot: v for node in followers(tree).values() for slot, v in node.leaders.items()}


def step(tree, x):
    """Visits the model and updates all that follows it. Returns the loss and whether it landed."""
    before = {variable: variable.value for variable in variables(tree).values()}
    loss = sum(place.leaf.value for place in settings(tree["model"]))
    grads = {v: np.zeros(v.value.shape, np.float32) for v in before if v.kind == "Param"}
    for place in all_places(tree["model"]):
        variable, index = place.variable, place.index
        for _ in range(place.visits):
            if variable.kind == "Param":
                distance = variable.value[index].astype(np.float32) - x
                loss += CURVATURE / 2 * np.sum(distance**2)
                grads[variable][index] += CURVATURE * distance if place.has_gradient else 0
            else:
                variable.value = variable.value.copy()
                variable.value[index] = _advanced(variable, x)[index]
    grads = {variable: grad.astype(variable.value.dtype) for variable, grad in grads.items()}
    for follower in followers(tree).values():
        follower.step(grads)
    ok = all(np.isfinite(variable.value).all() for variable in before)
    for variable, value in before.items():
        if not ok and variable.rollback:
            variable.value = value
    return loss, ok


def with_entry(metric, x):
    """The value of a metric once each of its members has got `x`."""
    if not np.isfinite(x):
        return metric.value
    old, count = np.moveaxis(metric.value, -1, 0)
    new = {"max": np.maximum, "min": np.minimum}.get(metric.reduce, np.add)(old, x)
    return np.stack([np.where(count, new, x), count + 1], -1)


def _advanced(variable, x):
    if variable.kind == "Metric":
        return with_entry(variable, x)
    if variable.kind == "Rng":
        with _plain_jax():
            keys = [np.asarray(jax.random.split(key))[0] for key in variable.value.reshape(-1, 2)]
        return np.reshape(keys, variable.value.shape)
    if variable.is_key:
        return variable.value
    return np.asarray(~variable.value if variable.value.dtype == bool else variable.value + 1)


def params_of(model):
    return [place for place in first_places(model) if place.variable.kind == "Param"]


def _is_matrix(params):
    return {path: value.ndim == 2 for path, value in params.items()}


def _pull_back(grads, first, params):
    return {p: -(grads[p] + params[p] - first[p]) / 4 for p in params}, first


# Its state is the first parameters, so it shows which values an optimiser started from.
ANCHORED = optax.GradientTransformation(dict, _pull_back)

# LAMB and the mask look at norms and ranks, so they tell a stack from its members.
# The default `eps` is zero in float16.
TRANSFORMATIONS = {
    "sgd": optax.sgd(0.25),
    "momentum": optax.sgd(optax.linear_schedule(0.25, 0.125, 3), momentum=0.5),
    "adam": optax.adam(0.25, b1=0.5, b2=0.75, eps=0.01),
    "masked adamw": optax.adamw(0.25, 0.5, 0.75, eps=0.01, weight_decay=0.5, mask=_is_matrix),
    "lamb": optax.lamb(0.25, 0.5, 0.75, eps=0.01),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.5)),
    "injected": optax.inject_hyperparams(optax.sgd)(0.25, momentum=0.5),
}
