"""Old pickles open and work, new ones name nothing that may move, and scripts reach workers."""

import functools
import importlib.machinery
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import assert_close, bytes_of

import cellax as cx
from release.every_class import Everything
from release.samples import RECORDED, SAMPLES, X, cloudpickled, linear, outcome
from release.signatures import SPECIAL, public_objects

HERE = Path(__file__).parent
PUBLIC = {"cellax", "cellax.nn", "cellax.util"}


def recorded(commit, name):
    """The pickle, and the outcome that the release itself got."""
    python, pickles = pickle.loads((HERE / commit / "samples.pickle").read_bytes())
    if SAMPLES[name].needs_cloudpickle and python != sys.version_info[:2]:
        pytest.skip("A cloudpickle holds bytecode, which is for one version of Python.")
    return pickles[name]


def opened(commit, name):
    return pickle.loads(recorded(commit, name)[0])


@functools.cache
def made(name):
    """Only for tests that change no cell."""
    return SAMPLES[name].make()


class TestOldPickles:
    @pytest.mark.sampled(24)
    @pytest.mark.parametrize(("commit", "name"), [(c, n) for c in RECORDED for n in RECORDED[c]])
    def test_it_gives_what_the_release_gave(self, commit, name):
        data, expected = recorded(commit, name)
        assert_close(outcome(SAMPLES[name], pickle.loads(data)), expected)

    @pytest.mark.parametrize("commit", RECORDED)
    @pytest.mark.parametrize("name", ["checkpoint", "smap", "grad", "holder"])
    def test_options_that_change_no_value_give_the_same_program(self, commit, name):
        old, new = (cx.inspect(fn, X) for fn in (opened(commit, name), made(name)))
        assert repr(old) == repr(new) and old.flops == new.flops

    @pytest.mark.parametrize("commit", RECORDED)
    def test_a_step_keeps_its_limit_and_forgets_its_traces(self, commit):
        step = opened(commit, "jit")
        step(X[0])
        with pytest.raises(RuntimeError, match="max_traces=1"):
            step(X)

    def test_a_step_keeps_its_budget(self):
        assert cx.inspect(opened("3acd19a", "budget"), X).plan is not None

    def test_an_optimizer_from_before_reset_says_that_it_cannot(self):
        with pytest.raises(TypeError, match="Make a new Optimizer"):
            opened("f5d9835", "optimizer")[1].reset()

    @pytest.mark.parametrize("commit", RECORDED)
    def test_a_verdict_names_the_same_cell(self, commit):
        verdict = opened(commit, "verdict")
        assert verdict.culprits() == [verdict._names[1]]  # The second cell got the logarithm.

    @pytest.mark.parametrize("commit", RECORDED)
    def test_each_public_object_is_found_under_its_old_path(self, commit):
        today, find = dict(public_objects()), pickle.Unpickler(io.BytesIO()).find_class
        for name, module in json.loads((HERE / commit / "modules.json").read_text()).items():
            found = find(module, name.rpartition(".")[2])
            # A file may now have the path that a function had, and then calls that function.
            assert found is today[name] or type(found).__call__ is today[name], name

    def test_no_old_path_hides_a_source_file(self):
        source = Path(cx.__file__).parents[1]
        for name, module in list(sys.modules.items()):
            if name.startswith("cellax."):
                folder = source.joinpath(*name.split(".")[:-1])
                spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
                assert getattr(module, "__file__", None) == (spec and spec.origin), name


def modules_named_by(data):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            if name == "subimport":  # Cloudpickle stores a module as a call of this.
                return lambda module: found.add(module) or importlib.import_module(module)
            return super().find_class(module, name)

    found = set()
    Recorder(io.BytesIO(data)).load()
    return {module for module in found if module.partition(".")[0] == "cellax"}


def with_methods(thing):
    """Cloudpickle names a bound method by its function. It stores a class method by its code."""
    names = [name for name in dir(thing) if name in SPECIAL or not name.startswith("_")]
    methods = (getattr(thing, name) for name in names if callable(getattr(type(thing), name, None)))
    return [thing, *(m for m in methods if getattr(m, "__self__", None) is thing)]


class TestNewPickles:
    @pytest.mark.parametrize("name", SAMPLES)
    def test_a_sample_names_only_public_modules(self, name):
        thing = made(name)
        assert modules_named_by(cloudpickled(with_methods(thing))) <= PUBLIC
        if not SAMPLES[name].needs_cloudpickle:
            assert modules_named_by(pickle.dumps(thing)) <= PUBLIC

    def test_every_class_and_method_names_only_public_modules(self):
        held = [*vars(Everything()).values(), *vars(made("additions")).values()]
        parts = [*jax.tree.leaves(held, lambda x: isinstance(x, cx.Module | cx.Cell))]
        parts += [cx.CellWarning(), *cx.cells(held).values()]
        public = [getattr(m, name) for m in (cx, cx.nn, cx.util) for name in m.__all__]
        data = cloudpickled([public, *map(with_methods, parts)])
        assert modules_named_by(data) == PUBLIC

    def test_no_kind_of_cell_module_or_transform_lacks_a_permanent_name(self):
        pending, checked = list(cx.Cell.__bases__), set()
        while pending:
            pending += (subclasses := (cls := pending.pop()).__subclasses__())
            if cls.__module__.startswith("cellax") and not subclasses:
                assert cls.__module__ in PUBLIC, f"Import {cls.__name__} in _pickling.py."
                checked.add(cls)
        assert {cx.nn.Linear, type(cx.vmap(abs))} <= checked

    def test_an_optimizer_of_optax_goes_on_as_the_original_does(self):
        layer = linear()
        original = layer, cx.Optimizer(layer, cx.apply_if_finite(optax.sgd(0.1, 0.9)))
        twin = pickle.loads(cloudpickled(original))
        for layer, opt in original, twin:
            opt.update(cx.read(cx.cells(layer)))
        assert bytes_of(twin) == bytes_of(original) != bytes_of((linear(), original[1]))


SCRIPT = """
import dataclasses, pickle, sys
explanation = pickle.loads(sys.stdin.buffer.read())  # It must import cellax by an old path.
import cloudpickle, jax.numpy as jnp, cellax as cx

class Log(cx.nn.LayerNorm):
    def __call__(self, x):
        return jnp.log(super().__call__(x))

@dataclasses.dataclass
class Gain(cx.Module):
    value: cx.Param
    def __call__(self, x):
        return self.value[...] * x

class Net(cx.Module):
    def __init__(self):
        self.gain, self.log, self.total = Gain(cx.Param(2.0)), Log(2), cx.State(0.0)
    def __call__(self, x):
        return self.log(self.gain(x))
    @cx.jit
    @cx.atomic
    def add(self, x):
        self.total.addupdate(self(x).sum())
    @cx.jit
    def double(self, x):
        return self.gain(x)

sys.stdout.buffer.write(cloudpickle.dumps((Net(), explanation)))
"""


@pytest.fixture(scope="module")
def from_a_script():
    given = recorded("3acd19a", "explanation")[0]
    done = subprocess.run([sys.executable, "-c", SCRIPT], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


class TestClassesFromAnotherProcess:
    @pytest.fixture
    def net(self, from_a_script):
        return pickle.loads(from_a_script)[0]

    @pytest.mark.long
    def test_an_old_pickle_opens_before_cellax_is_imported(self, from_a_script):
        assert pickle.loads(from_a_script)[1].operation == "log"

    def test_they_name_only_public_modules(self, from_a_script):
        assert modules_named_by(from_a_script) <= PUBLIC

    def test_methods_work_and_modules_stay_frozen(self, net):
        assert_close(net.double(X), 2 * X)
        _, verdict = net.add(X)  # Half of what a norm gives is negative.
        assert "Net.total" in verdict.culprits()[0] and net.total[...] == 0
        net.log.bias[...] = 3.0
        normed = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
        assert net.add(X)[1].ok
        assert_close(net.total[...], np.log(normed + 3).sum(), 1e-4)
        with pytest.raises(AttributeError, match="frozen"):
            net.gain.other = 1

    def test_operations_keep_their_paths(self, net):
        assert cx.explain(net, X).path == cx.explain(net.add, X).path == "log"
        rows = [line.split()[:2] for line in cx.inspect(net, X).summary().splitlines()]
        assert ["gain", "Gain"] in rows and ["log", "Log"] in rows

    def test_a_callback_with_the_wrong_parameters_is_still_refused(self, net):
        for callback in net, net.__call__:
            with pytest.raises(TypeError, match=r"takes \(x\)"):
                cx.shard(net, callback)

    def test_they_go_on_to_a_further_worker(self, net):
        twin = pickle.loads(cloudpickled(net))
        assert_close(jax.jit(twin.double)(X), 2 * X)
