"""The reference's training step, by a gradient in closed form and Optax. No cellax here either."""

import dataclasses

import jax
import numpy as np
import optax

from life.reference import Variable, first_places, places, rebuilt, variables

# Each use of a `Param` adds CURVATURE / 2 * (w - x) ** 2 to the loss.
CURVATURE = 0.25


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
        with jax.set_mesh(None):
            return jax.device_get(self.init_fn(self.shown(lambda variable: variable.value)))

    def reset(self):
        for (path, slot), value in zip(
            self.items(), jax.tree.leaves(self.first_state()), strict=True
        ):
            if "hyperparams" not in path.split("."):
                slot.value = np.asarray(value, slot.value.dtype)

    def shown(self, array_of):
        return {name: array_of(variable)[index] for name, (variable, index) in self.rows.items()}

    def step(self, grads):
        params = self.shown(lambda variable: variable.value)
        state = self.structure.unflatten([slot.value for slot in self.values()])
        with jax.set_mesh(None):
            updates, state = jax.device_get(self.update_fn(self.shown(grads.get), state, params))
        for name, (variable, index) in self.rows.items():
            variable.value = variable.value.copy()
            variable.value[index] += updates[name].astype(variable.value.dtype)
        for slot, value in zip(self.values(), jax.tree.leaves(state), strict=True):
            slot.value = np.asarray(value, slot.value.dtype)


class SlowCopy(dict):
    """Its items are the kept variables, under the source's paths."""

    def __init__(self, source, rate, every):
        self.rate, self.every, self.leaders = rate, every, {}
        self.source = rebuilt(source, lambda variable: variable)
        for path, variable in variables(source).items():
            if variable.kind != "Rng":
                value = variable.value.astype(np.float32) if variable.is_float else variable.value
                self[path] = dataclasses.replace(variable, kind="slot", value=value, placed=False)
                self.leaders[self[path]] = variable
        if every > 1:
            self["_phase"] = Variable("slot", np.zeros((), np.int32))

    def as_read(self):
        """The source's structure and dtypes, with the kept values."""
        kept = {source: slot for slot, source in self.leaders.items()}

        def read(variable):
            value = kept.get(variable, variable).value.astype(variable.value.dtype)
            return dataclasses.replace(variable, value=value)

        return rebuilt(self.source, read)

    def step(self, grads):
        phase = self["_phase"].value if self.every > 1 else 0
        for slot, source in self.leaders.items() if phase == 0 else ():
            new = source.value.astype(slot.value.dtype)
            if slot.is_float:
                new = np.asarray(slot.value + self.rate * (new - slot.value))
            slot.value = new
        if self.every > 1:
            self["_phase"].value = np.asarray((phase + 1) % self.every)


class Views(dict):
    """Views and rows that are kept beside the model. They list nothing, so it has no items."""

    def __init__(self, source, dtype, rows):
        """`rows` has an index for the names of some outermost stacks."""
        self.source, self.leaders = rebuilt(source, lambda variable: variable), {}
        self.dtype, self.rows = dtype, rows

    def shown(self, variable):
        return variable.value.astype(self.dtype) if variable.kind == "Param" else variable.value

    def step(self, grads):
        """They show the model's variables, so they have nothing to update."""


def follow(slot, leader):
    """A slot is split as its parameter, or as one member of it."""
    slot.spec = leader.spec[len(leader.shape) - len(slot.shape) :]


def leaders(tree):
    """For each slot that goes with a variable of the model, that variable."""
    followers = [node for name, node in tree.items() if name != "model"]
    return {slot: leader for node in followers for slot, leader in node.leaders.items()}


def is_followed(tree, variable):
    """Whether an optimiser or a slow copy uses `variable`. Plain SGD has no slot to tell by."""
    rows = tree["optimizer"].rows.values() if "optimizer" in tree else ()
    return variable in [*leaders(tree).values(), *(param for param, _ in rows)]


def step(tree, x):
    """Visits the model and updates all that follows it. Returns the loss and whether it landed."""
    before = {variable: variable.value for variable in variables(tree).values()}
    loss, grads = 0.0, {}
    for place in places(tree["model"]):
        variable = place.variable
        for _ in range(place.visits):
            if variable.kind == "Param":
                distance = variable.value.astype(np.float32) - x
                loss += CURVATURE / 2 * np.sum(distance**2)
                grads[variable] = grads.get(variable, 0) + CURVATURE * distance
            else:
                variable.value = np.asarray(_advanced(variable), variable.value.dtype)
    grads = {variable: np.asarray(grad, variable.value.dtype) for variable, grad in grads.items()}
    for name, follower in tree.items():
        if name != "model":
            follower.step(grads)
    ok = all(np.isfinite(variable.value).all() for variable in before)
    for variable, value in before.items():
        if not ok and variable.rollback:
            variable.value = value
    return loss, ok


def _advanced(variable):
    if variable.kind == "Rng":
        with jax.set_mesh(None):
            keys = [np.asarray(jax.random.split(key))[0] for key in variable.value.reshape(-1, 2)]
        return np.reshape(keys, variable.value.shape)
    if variable.is_key:
        return variable.value
    return ~variable.value if variable.value.dtype == bool else variable.value + 1


def params_of(model):
    return [place for place in first_places(model) if place.variable.kind == "Param"]


def _is_matrix(params):
    return {path: value.ndim == 2 for path, value in params.items()}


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
