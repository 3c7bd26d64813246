"""Writes a release's folder. Run it with that release's source, not today's:

PYTHONPATH=<the release>/src:tests python -m release.record <its commit>
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import jax

import cellax as cx
from release.samples import RECORDED, Additions, cloudpickled, outcome, small
from release.signatures import public_objects, signatures

HERE = Path(__file__).parent


def dumped(sample, thing):
    data = cloudpickled(thing) if sample.needs_cloudpickle else pickle.dumps(thing, protocol=4)
    for folder in HERE.parent, Path(cx.__file__).parents[1]:  # Code holds the path of its file.
        data = data.replace(bytes(folder), b"_" * len(bytes(folder)))
    return data


def source_modules():
    """The module under which a pickle names each public object, or the methods of a class."""
    found = {}
    for name, value in public_objects():
        if inspect.isfunction(value) or inspect.isclass(value):
            is_own = name.endswith(f".{value.__qualname__}")
            if is_own and value.__module__ not in ("cellax", "cellax.nn", "cellax.util"):
                owner = name.rpartition(".")[0] if "." in value.__qualname__ else name
                found[owner] = value.__module__
    return found


def record(commit):
    folder = HERE / commit
    folder.mkdir()
    pickles = {}
    for name, sample in RECORDED[commit].items():
        thing = sample.make()
        pickles[name] = dumped(sample, thing), outcome(sample, thing)
    (folder / "samples.pickle").write_bytes(pickle.dumps((sys.version_info[:2], pickles), 4))
    (folder / "modules.json").write_text(json.dumps(source_modules(), indent=0) + "\n")
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if "additions" in pickles:
        cx.save(folder / "additions.safetensors", small(Additions()), metadata={"step": 7})


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(sys.argv[1])
