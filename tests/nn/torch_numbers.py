"""Writes what PyTorch gives, in float64, for each case. `make torch-numbers` runs it."""

import numpy as np
from layer_cases import CASES, LARGE, NUMBERS, summary
from safetensors.numpy import save_file

SPATIAL = ("Conv", "ConvTranspose", "max_pool", "avg_pool")


def rank_of(case):
    return len(case.args[-1]) if case.layer in SPATIAL else case.options["rank"]


def has_pairs(case):
    return np.ndim(case.options.get("padding")) == 2


def our_name(case, name):
    first = "parts.0" if "Parametrized" in case.weight else "weight"
    ours = {"original": first, "original0": "g", "original1": "v", "0._u": "u", "0._v": "v"}
    part = name.removeprefix("parametrizations.weight.")
    return name if part == name else f"weight.{ours[part]}"


def build(nn, case):
    name, options = case.layer, {k: v for k, v in case.options.items() if k != "rank"}
    if name in SPATIAL:
        name = {"max_pool": "MaxPool", "avg_pool": "AvgPool"}.get(name, name) + f"{rank_of(case)}d"
    if options.get("padding") == "valid" or has_pairs(case):
        options["padding"] = 0
    if name in ("LayerNorm", "RMSNorm"):
        options["elementwise_affine"] = options.pop("affine", True)
    if name == "RMSNorm":
        options.setdefault("eps", 1e-6)  # PyTorch's default depends on the dtype.
    if name == "MultiheadAttention":
        options["batch_first"] = True
    name = {"Embed": "Embedding", "BatchNorm": "BatchNorm1d"}.get(name, name)
    layer = getattr(nn, name)(*case.args, **options).double()
    kind, axis, training = case.weight or (None, None, case.call.get("train"))
    if kind == "Parametrized":
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())
    elif kind:
        apply = {"WeightNorm": "weight_norm", "SpectralNorm": "spectral_norm"}[kind]
        getattr(nn.utils.parametrizations, apply)(layer, dim=axis)
    return layer.train(training is not False)


def run(torch, case, layer, inputs):
    if case.layer == "Embed":
        return (layer(torch.tensor(case.call["ids"])),)
    x, *rest = inputs
    if case.layer == "LSTMCell":
        return layer(x, tuple(rest) or None)
    if case.layer == "BatchNorm":
        rows, y = torch.tensor(case.call.get("mask", np.ones(x.shape[:-1], bool))), 0 * x
        y[rows] = layer(x[rows])
        return (y,)
    if case.layer == "MultiheadAttention":
        context = (rest[0] if rest else x).expand(*x.shape[:-2], -1, -1)
        seen = np.ones((*x.shape[:-1], context.shape[-2]), bool) & case.call.get("mask", True)
        seen = np.tril(seen) if case.call.get("causal") else seen
        hidden = torch.tensor(~seen.reshape(-1, *seen.shape[-2:]).repeat(layer.num_heads, 0))
        if "bias" in case.call:
            bias = np.broadcast_to(case.call["bias"], (*x.shape[:-2], *case.call["bias"].shape))
            hidden = torch.tensor(bias).double().reshape(hidden.shape).masked_fill(hidden, -np.inf)
        return layer(x, context, context, attn_mask=hidden, need_weights=False)[:1]
    if case.layer in (*SPATIAL, "GroupNorm"):
        leading = x.shape[: -rank_of(case) - 1]
        x = x.reshape(-1, *x.shape[len(leading) :]).movedim(-1, 1)
        if has_pairs(case):
            x = torch.nn.functional.pad(x, sum(case.options["padding"][::-1], ()))
        y = layer(x).movedim(1, -1)
        return (y.reshape(*leading, *y.shape[1:]),)
    return (layer(*inputs),)


def numbers_of(torch, case):
    random = np.random.default_rng(0)

    def normal(shape):
        return torch.tensor(random.normal(size=tuple(shape)).astype(np.float32)).double()

    layer = build(torch.nn, case)
    for name, value in layer.state_dict().items():
        if value.is_floating_point():
            value.copy_(
                normal(value.shape).abs() if name == "running_var" else normal(value.shape) / 2
            )
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    inputs = [normal(shape) for shape in case.shapes]
    inputs = [(x.round() if case.tied else x).requires_grad_() for x in inputs]
    outputs = run(torch, case, layer, inputs)
    cotangents = [normal(y.shape) for y in outputs]
    torch.autograd.backward(outputs, cotangents)
    return {
        "before": before,
        "after": dict(layer.named_buffers()),
        "inputs": dict(enumerate(inputs)),
        "outputs": dict(enumerate(outputs)),
        "cotangents": dict(enumerate(cotangents)),
        "input_grads": {i: x.grad for i, x in enumerate(inputs)},
        "grads": {name: param.grad for name, param in layer.named_parameters()},
    }


def main():
    import torch  # pytest imports this file too, where PyTorch may be missing.

    torch.manual_seed(0)
    arrays = {}
    for name, case in CASES.items():
        for group, values in numbers_of(torch, case).items():
            for key, value in values.items():
                narrow = value.float() if value.is_floating_point() else value.int()
                arrays[f"{name}/{group}/{our_name(case, str(key))}"] = (
                    narrow.detach().contiguous().numpy()
                )
    for name, case in LARGE.items():
        for key, value in build(torch.nn, case).state_dict().items():
            arrays[f"{name}/initial/{key}"] = summary(value.numpy())
    save_file(arrays, NUMBERS, {"torch": str(torch.__version__)})
    print(f"Wrote {len(CASES)} cases from PyTorch {torch.__version__} to {NUMBERS}.")


if __name__ == "__main__":
    main()
