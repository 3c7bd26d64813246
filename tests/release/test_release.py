import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import pytest
from support import assert_close, bytes_of

import cellax as cx
from release.every_class import Everything, filled, picklable
from release.samples import Additions, small
from release.signatures import signatures

HERE = Path(__file__).parent
RELEASED = {
    f"{path.parent.name}:{name}": parameters
    for path in sorted(HERE.glob("*/signatures.json"))
    for name, parameters in json.loads(path.read_text()).items()
}
NOW = signatures()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_only_gains_optional_keywords(name):
    old, new = RELEASED[name], NOW[name.partition(":")[2]]
    if old is None or name.endswith("minimize"):  # It passes all other keywords on to the loss.
        assert new == old
        return
    required = {name for name, _, default in old if default is None}  # It may gain a default.
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    assert [parameter for parameter in new if parameter in old] == old
    for _, kind, default in (parameter for parameter in new if parameter not in old):
        assert kind == "KEYWORD_ONLY" and default is not None


def use(tree):
    """Depends on the options that a pickle must keep too: ties, merges, rates and stacks."""
    x = jnp.array([[0.5, -1.0], [2.0, 0.25], [1.0, 3.0]])
    cx.vmap(lambda _: tree["cells"][2].addupdate(1))(x)
    cx.atomic(lambda: [cell.addupdate(1) for cell in tree["cells"]], check=lambda _: False)()
    cx.write(tree["slow"], cx.read(cx.cells(tree["slow"])) | {"_phase": 0})
    for update in tree["slow"].update, lambda: tree["moments"].update(x):
        update()
    layer_norm, rms_norm, batch_norm = tree["norms"]
    return [
        tree["drop"](tree["embed"](jnp.arange(3)), train=True),
        [layer_norm(x), rms_norm(x), batch_norm(x, train=True), tree["levels"](x)],
        [tree["layers"](x), tree["slow"][0](x), tree["slow"][1].weight[...]],
        tree["range"](x, update=True),
    ]


def test_a_pickle_of_the_release_opens_and_works():
    old, new = pickle.loads((HERE / "pickled.pickle").read_bytes()), picklable()
    assert repr(cx.cells(old)) == repr(cx.cells(new)) and bytes_of(old) == bytes_of(new)
    assert old["tied"] is old["embed"].weight and old["slow"][1].weight.dtype == jnp.bfloat16
    assert_close(use(old), use(new), 0)
    assert bytes_of(old) == bytes_of(new)


def test_a_new_pickle_works():
    tree = picklable()
    twin = pickle.loads(pickle.dumps(tree))
    assert_close(use(twin), use(tree), 0)
    with pytest.raises(TypeError, match="Cannot change a list"):
        twin["slow"].append(None)


def test_format_1_opens_for_good():
    tree = Everything()
    assert cx.load(HERE / "format_1.safetensors", tree) == ([], [])
    assert bytes_of(tree) == bytes_of(filled(Everything()))


def test_a_file_with_the_classes_of_the_second_release_opens():
    model, path = Additions(), HERE / "3acd19a/additions.safetensors"
    assert cx.load(path, model) == ([], []) and cx.load_metadata(path) == {"step": 7}
    assert bytes_of(model) == bytes_of(small(Additions()))
