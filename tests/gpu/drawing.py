"""The random models of the other harnesses, built without values on devices that only compile."""

import dataclasses
import os

import jax
from budgets import cases, steps
from jax import P
from jax.sharding import AxisType
from life import features
from life.chance import Chance
from support import Bag

import cellax as cx
from gpu.compiling import array_on, gpus, lazy_on

SOAK = float(os.environ.get("CELLAX_SOAK") or 0)


def seeds(quick, soak):
    """Each seed with the fields that it fixes: those in `quick`, and in a soak more with none."""
    return [*enumerate(quick), *((1000 + i, {}) for i in range(int(soak * SOAK)))]


def mesh_of(case):
    """Eight devices, as the cases assume, or one for a case with no axes."""
    kind = AxisType.Explicit if case.axes == "explicit" else AxisType.Auto
    return jax.set_mesh(gpus(8 if case.axes else 1, kind))


class Loop(cases.Step):
    """A scan or map of `budgets.cases`. Build and use it under `mesh_of(case)`."""

    def __init__(self, case, memory):
        def build():
            cases.Step.__init__(self, dataclasses.replace(case, split=None), memory)
            self.case = case
            self.inputs = [array_on(self._spec_of(x), *x.shape) for x in self.inputs]
            return Bag(cells=self.cells, stack=self.stack)

        def rule(path, _):
            is_split = path.startswith("stack") or path == "cells.last"
            return self._spec(path.startswith("stack")) if is_split else P()

        cx.lazy(build, rule)

    def _spec_of(self, x):
        return P("d") if self.case.axes == "manual" else self._spec(x.ndim == 3)

    def _placed(self, value, spec):
        return value


def draw_step(seed, **fixed):
    """A callback makes the host wait by its nature, so these steps have none."""
    return steps.draw_step(seed, callback=None, **({"large": None} if fixed else {}) | fixed)


def learner_of(case, rule=lambda *_: P()):
    """A learner of `budgets.steps`, and its batch. Build and use them under `mesh_of(case)`."""
    learner = cx.lazy(lambda: steps.Learner(case, None), rule)
    return learner, array_on(P("d"), steps.ROWS, steps.WIDTH)


def tree_of(seed, sharding):
    """A model of `life` with its optimiser, slow copy and views, and that in words."""
    chance = Chance(seed, without=())
    model = features.random_model(chance)
    learner = features.learner(chance, model.expected)

    def build():
        return learner.real(features.random_model(Chance(seed, without=())).real)

    return lazy_on(sharding, build), f"{learner.text}, where the model is {model.text}"
