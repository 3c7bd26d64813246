"""Each row: a mistake, words of the advice that it gets, and programs that follow the advice, each
with the value of its last expression. `given.py` has the names: `m` is a `Scale` by `w` = [1, 2],
`x` is [3, 4], and `c` and `s` are a `Cell` and a `State` at 0."""

# fmt: off
CELLS = [
    ("w.set(x[None, :1])", "Write to a part with cell[index]", {"w[:1] = x[:1]; w[...]": [3, 2]}),
    ("cx.Param({'a': x})", "For a tree of arrays, use cx.wrap or cx.write",
     {"cx.wrap({'a': x})['a'][...]": [3, 4], "cx.write(m, {'w': x}); w[...]": [3, 4]}),
    ("cx.State(0).set(2.5)", "Convert the value first, or create the cell with the dtype",
     {"n = cx.State(0); n.set(int(2.5)); n[...]": 2, "s.set(2.5); s[...]": 2.5}),
    ("cx.State(np.int64(2**40))", "Subtract an offset, or use a wider dtype",
     {"cx.State(np.int64(2**40 + 1) - 2**40)[...]": 1,
      "under(jax.enable_x64(), lambda: cx.State(np.int64(2**40)))[...].item() - 2**40": 0}),
    ("n = under(jax.enable_x64(), lambda: cx.State(2**40)); cx.jit(n.addupdate)(1)",
     "Call it under jax.enable_x64(True)",
     {"e = jax.enable_x64; n = under(e(), lambda: cx.State(2**40)); "
      "under(e(), lambda: cx.jit(n.addupdate)(1)); n[...].item() - 2**40": 1}),
    ("w.set(np.ma.masked_array(x, [0, 1]))", "Say what stands for the masked entries",
     {"w.set(np.ma.masked_array(x, [0, 1]).filled(np.nan)); w[...]": [3, float("nan")]}),
    ("np.asarray(w, copy=False)", "Leave out copy=False", {"np.asarray(w)": [1, 2]}),
    ("cx.jit(lambda: np.asarray(w))()", "Use jax.numpy on cell[...]",
     {"cx.jit(lambda: jnp.asarray(w[...]))()": [1, 2]}),
    ("x * w", "Read it first: cell[...]", {"x * w[...]": [3, 8]}),
    ("w += x", "Write cell.addupdate(x), or cell[...] += x",
     {"w.addupdate(x); w[...]": [4, 6], "w[...] *= x; w[...]": [3, 8]}),
    ("cx.Rng(2**63 + 5)", "Pass seed % 2**63",
     {"cx.Rng((2**63 + 5) % 2**63)() == cx.Rng(5)()": True}),
    ("cx.Rng(rng)", "To fork: cx.Rng(rng())", {"cx.Rng(rng())() == rng()": False}),
    ("lose(w); w[...]", "Bring it back with cx.load or cx.write",
     {"lose(w); cx.write(m, {'w': x}); w[...]": [3, 4],
      "cx.save('f', m); lose(w); cx.load('f', m); w[...]": [1, 2]}),
    ("cx.shard(m, lambda *_: split('Explicit').update(spec=P())); "
     "w.set(jax.device_put(x, split('Explicit')))", "Use jax.sharding.reshard on the value",
     {"e = split('Explicit'); whole = e.update(spec=P()); cx.shard(m, lambda *_: whole); "
      "w.set(jax.sharding.reshard(jax.device_put(x, e), whole)); w[...]": [3, 4],
      "e = split('Explicit'); cx.shard(m, lambda *_: e); w.set(jax.device_put(x, e)); "
      "w[...]": [3, 4]}),
]

TREES = [
    ("jax.tree.map(lambda _: x, m)", "Map over cx.read(cx.cells(tree)), and put the result back",
     {"cx.write(m, jax.tree.map(jnp.negative, cx.read(cx.cells(m)))); w[...]": [-1, -2]}),
    ("lax.stop_gradient(m)", "use cx.view(model, stop_gradient=True)",
     {"jax.tree.leaves(cx.read(m))": [[1, 2]],
      "jax.tree.leaves(cx.read(cx.cells(Bag(m=m, s=s), cx.Param)))": [[1, 2]],
      "cx.grad(lambda: lax.stop_gradient(cx.read(m)).loss(w[...]), wrt=m)()['w']": [1, 2],
      "cx.grad(lambda: cx.view(m, stop_gradient=True).loss(w[...]), wrt=m)()['w']": [1, 2]}),
    ("m.w = x", "To write to the cell: self.", {"m.w[...] = x; m(x)": [9, 16]}),
    ("Bag(n=1).n = 2", "Keep what changes in a cell",
     {"read = cx.jit(lambda b: b.n[...]); b = Bag(n=s); read(b); b.n[...] = 2; read(b)": 2}),
    ("cx.Optimizer(Scale, sgd)", "Pass an instance",
     {"cx.Optimizer(m, sgd).minimize(m.loss, x)": 11}),
    ("cx.grad(m.loss, wrt=cx.read(m))(x)", "Pass the live model that it was read from",
     {"cx.grad(m.loss, wrt=m)(x)['w']": [3, 4]}),
    ("cx.SlowModel(m.loss)", "Pass a module, or a dict or list", {"cx.SlowModel(m).loss(x)": 11}),
    ("cx.Optimizer({'w': x}, sgd)", "Turn arrays into cells with cx.wrap",
     {"t = cx.wrap({'w': x}); cx.Optimizer(t, sgd).update({'w': x}); t['w'][...]": [0, 0]}),
    ("cx.grad(m.loss, wrt=[c, Plain(w)])", "Let the class inherit from cx.Module",
     {"cx.grad(m.loss, wrt=[c, Bag(held=w)])(x)['1.held']": [3, 4]}),
    ("cx.cells({'a.b': w, 'a': {'b': c}})", "Rename one of the keys or attributes",
     {"list(cx.cells({'a_b': w, 'a': {'b': c}})) == ['a_b', 'a.b']": True}),
    ("cx.cells(Parent(lambda p: p))", "give the child only the cells that it needs",
     {"p = Parent(lambda p: p.w); cx.write(p, {'w': 2.0}); p.child.held[...]": 2}),
    ("copy.deepcopy(Closing())", "Use a method, which a copy rebinds (cx.jit of one too)",
     {"twin = copy.deepcopy(Binding()); twin.w[...] = x; twin.run(x)": 25,
      "twin = copy.deepcopy(Binding(cx.jit)); twin.w[...] = x; twin.run(x)": 25,
      "cx.read(cx.cells(Closing()))['w']": [1, 2]}),
    ("cx.write(cx.read(m), m)", "The order is cx.write(tree, values)",
     {"cx.write(m, cx.read(Scale(x))); w[...]": [3, 4]}),
    ("cx.write(Bag(m=m, s=s), {'s': 1.0})", "To write a part, pass a part of cx.cells(tree)",
     {"cx.write(cx.cells(Bag(m=m, s=s), cx.State), {'s': 1.0}); s[...]": 1}),
    ("cx.write(tied(), {'a': 2.0, 'b': 3.0})", "Give it one value, or use two cells",
     {"t = tied(); cx.write(t, {'b': 3.0}); t['a'][...]": 3}),
    ("cx.view(m, dtype='bfloat16').w.set(x)", "Write to the model that the view was made of",
     {"v = cx.view(m, dtype='bfloat16'); w.set(x); v.w[...]": [3, 4]}),
    ("cx.replace(tied(), 'a', lambda _: c)", "Replace the tied cell itself, with tied=True",
     {"cx.replace(tied(), 'a', lambda _: c, tied=True)['b'][...]": 0,
      "cx.replace(tied(), 'a', lambda _: c, tied=False)['b'][...]": 1}),
    ("cx.replace([m, cx.Optimizer(m, sgd)], '0.w', lambda _: cx.Param(x))", "Build that part anew",
     {"n = cx.replace(m, 'w', lambda _: cx.Param(x)); cx.Optimizer(n, sgd).minimize(n.loss, x); "
      "n.w[...]": [0, 0]}),
    ("cx.replace([cx.SlowModel(m)], '0.w', lambda _: cx.Param(x))", "Replace it in the source",
     {"cx.SlowModel(cx.replace(m, 'w', lambda _: cx.Param(x))).loss(x)": 25}),
    ("b = Bag(w=w, t=1.0); cx.replace([b, cx.SlowModel(b)], '0.t', lambda _: 2.0)",
     "Make that one anew from the new model, or pass tied=False",
     {"cx.SlowModel(cx.replace(Bag(w=w, t=1.0), 't', lambda _: 2.0)).t": 2,
      "b = Bag(w=w, t=1.0); "
      "[n.t for n in cx.replace([b, cx.SlowModel(b)], '0.t', lambda _: 2.0, tied=False)]": [2, 1]}),
    ("cx.astype(cx.Param(2.0**17), 'float16')", "Give astype a wider dtype",
     {"cx.astype(cx.Param(2.0**17), 'bfloat16')[...]": 2**17}),
    ("cx.replace(Closing(), 'w', lambda _: cx.Param(x))", "closes over it. Use a method",
     {"cx.replace(Binding(), 'w', lambda _: cx.Param(x)).run(x)": 25}),
    ("cx.shard(m, lambda *_: None)", "Give a PartitionSpec or a Sharding",
     {"under(jax.set_mesh(mesh()), lambda: cx.shard(m, lambda *_: P())); "
      "w.sharding.shard_shape((2,))": [2]}),
    ("cx.shard(m, lambda *_: P('d'))", "Use jax.set_mesh(mesh), or give a NamedSharding",
     {"under(jax.set_mesh(mesh()), lambda: cx.shard(m, lambda *_: P('d'))); "
      "w.sharding.shard_shape((2,))": [1],
      "cx.shard(m, lambda *_: split()); w.sharding.shard_shape((2,))": [1]}),
    ("cx.shard(cx.Param([1.0] * 3), lambda *_: split())", "Name only axes of the mesh",
     {"p = cx.Param([1.0] * 4); cx.shard(p, lambda *_: split()); p.sharding.shard_shape((4,))":
      [2]}),
    ("cx.jit(lambda: cx.shard(m, lambda *_: split()))()", "moves values, so call it outside",
     {"cx.shard(m, lambda *_: split()); cx.jit(m)(x)": [3, 8]}),
    ("cx.lazy(Scale, slots=lambda *_: P())", "slots needs a rule for the parameters too",
     {"under(jax.set_mesh(mesh()), lambda: cx.lazy(Scale, lambda *_: P(), slots=lambda *_: P()))"
      ".w[...]": [1, 2]}),
    ("cx.lazy(lambda: {'w': x})", "returns no cells. For plain arrays, use cx.wrap",
     {"cx.lazy(lambda: cx.wrap({'w': x}))['w'][...]": [3, 4]}),
    ("cx.lazy(lambda: Bag(w=cx.Param(1.0), f=lambda a=jnp.ones(2): a))",
     "Make it an attribute, or compute it with NumPy",
     {"cx.lazy(lambda: Bag(w=cx.Param(1.0), a=jnp.ones(2))).a": [1, 1],
      "cx.lazy(lambda: Bag(w=cx.Param(1.0), f=lambda a=np.ones(2): a)).f()": [1, 1]}),
]

STACKS = [
    ("cx.Stack(m, 2)", "For members that exist already, use Stack.of",
     {"cx.Stack.of([m, Scale(x)]).w[...]": [[1, 2], [3, 4]]}),
    ("cx.Stack(iter([m, Scale(x)]).__next__, 2)", "only one member has it. For members that exist",
     {"cx.Stack.of([m, Scale(x)])[1](x)": [9, 16]}),
    ("cx.Stack(lambda: None, 2)", "Let it return one member",
     {"cx.Stack(Scale, 2).w.shape": [2, 2]}),
    ("cx.Stack.of([])", "Use Stack(factory, 0)", {"cx.Stack(Scale, 0).w.shape": [0, 2]}),
    ("cx.Stack.of([nn.Dropout(r, rng=rng) for r in (0.0, 1.0)])", "must be in a cell: use cx.State",
     {"layers = cx.Stack.of([nn.Dropout(cx.State(r), rng=rng) for r in (0.0, 1.0)]); "
      "cx.jit(cx.vmap(lambda layer: layer(x, train=True)))(layers)": [[3, 4], [0, 0]]}),
    ("cx.Stack.of([cx.Optimizer(Scale(), optax.sgd(r)) for r in (1.0, 2.0)])",
     "optax.inject_hyperparams for an optimiser's settings",
     {"tx = optax.inject_hyperparams(optax.sgd); "
      "t = cx.Stack.of([(n := Scale(), cx.Optimizer(n, tx(r))) for r in (1.0, 2.0)]); "
      "cx.jit(cx.vmap(lambda p: p[1].update({'w': x})))(t); cx.cells(t)['0.w'][:, 0]": [-2, -5]}),
    ("cx.Stack.of([m, Scale(1.0)])", "Stack only members that are alike",
     {"cx.Stack.of([Scale(0.0), Scale(1.0)]).w[...]": [0, 1]}),
    ("cx.Stack.of([[s], [cx.State(1.0, merge='sum')]])", "Give them the same options",
     {"cx.Stack.of([[s], [cx.State(1.0)]])[1][0][...]": 1}),
    ("cx.Stack.of([tied(), {'a': cx.Param(1.0), 'b': cx.Param(1.0)}])",
     "Tie the same cells in each",
     {"t = cx.Stack.of([tied(), tied()]); t[1]['a'][...] = 2; t[1]['b'][...]": 2}),
    ("cx.Stack.of([[m], [m], [Scale()]])", "Share a cell among all members, or among none",
     {"t = cx.Stack.of([[m]] * 3); w.set(x); t[2][0](x)": [9, 16]}),
    ("cx.Stack.of([Bag(t=(t := pair()), first=t[0]) for _ in 'ab'])",
     "Keep the index, and take the rows where they are used",
     {"b = cx.Stack.of([Bag(t=pair(), first=1) for _ in 'ab'])[0]; b.t[b.first](x)": [9, 16]}),
    ("t = pair(); cx.write([t, t[1]], {'0.w': np.ones((2, 2)), '1.w': x})",
     "Give each row one value",
     {"t = pair(); cx.write([t, t[1]], {'0.w': np.ones((2, 2))}); t[1].w[...]": [1, 1]}),
    ("pair().loss(x)", "pass the stack to cx.scan as xs; for one, use stack[i]",
     {"cx.scan(lambda _, n: (None, n.loss(x)), None, pair())[1]": [11, 25],
      "pair()[1].loss(x)": 25}),
    ("pair()[[0, 0]].w.set(x)", "Choose each row once",
     {"t = pair(); t[[0]].w.set(x); t.w[...]": [[3, 4], [3, 4]]}),
    ("t = pair(); cx.jit(lambda i: t[i : i + 1].w[...])(1)", "stack[start + jnp.arange(length)]",
     {"t = pair(); cx.jit(lambda i: t[i + jnp.arange(1)].w[...])(1)": [[3, 4]]}),
    ("pair()['w']", "use cx.cells(stack)[path]", {"cx.cells(pair())['w'][...]": [[1, 2], [3, 4]]}),
    ("cx.Optimizer(pair()[0], sgd)", "or separate copies from stack.unstack()",
     {"t = pair(); cx.Optimizer(t, sgd).minimize(t[0].loss, x); t.w[...]": [[-2, -2], [3, 4]],
      "n = pair().unstack()[0]; cx.Optimizer(n, sgd).minimize(n.loss, x); n.w[...]": [-2, -2]}),
    ("t = pair(); cx.vmap(lambda n: n.w.set(t.w[0]))(t)", "or read the value beforehand",
     {"t = pair(); first = t.w[0]; cx.vmap(lambda n: n.w.set(first))(t); t.w[1]": [1, 2]}),
    ("t = pair(); cx.lmap(lambda n: (n.w.addupdate(1), t.w.addupdate(2))[0])(t)",
     "Write it one way",
     {"t = pair(); cx.lmap(lambda n: n.w.addupdate(1))(t); t.w[1]": [4, 5]}),
]

TRANSFORMS = [
    ("cx.jit(m.loss(x))", "Pass the function itself, not its result", {"cx.jit(m.loss)(x)": 11}),
    ("cx.jit(lambda mode: x)('a')", "List it in static_argnames, or make it a cx.Module",
     {"cx.jit(lambda mode: len(mode), static_argnames='mode')('a')": 1,
      "cx.jit(lambda mode: len(mode.name))(Bag(name='a'))": 1}),
    ("cx.jit(sum, static_argnums=0)(np.arange(3))",
     "Pass a tuple, a frozen dataclass or a cx.Module", {"cx.jit(sum, static_argnums=0)((1, 2))":
      3}),
    ("f = cx.jit(jnp.sum, max_traces=1); f(x); f(1.0)", "Keep that the same, or raise the limit",
     {"f = cx.jit(jnp.sum, max_traces=2); f(x), f(1.0)": [7, 1]}),
    ("cx.jit(jnp.sum).lower(x).compile()(1.0)", "Call the step itself, or lower it again",
     {"f = cx.jit(jnp.sum); f.lower(x).compile(); f(1.0), f.lower(1.0).compile()(1.0)": [1, 1]}),
    ("cx.jit(lambda: Plain(w[...]))()", "Return arrays in a pytree",
     {"cx.jit(lambda: cx.read(cx.cells(m)))()['w']": [1, 2]}),
    ("cx.jit(lambda: cx.State(x))()", "Create it beforehand, or return its value",
     {"cx.jit(lambda: cx.State(x)[...])()": [3, 4], "cx.jit(s.set)(1.0); s[...]": 1}),
    ("k = []; "
     "under(contextlib.suppress(RuntimeError), cx.jit(lambda: k.append(cx.State(x)))); k[0][...]",
     "has returned. Create it beforehand", {"cx.jit(w.set)(x); w[...]": [3, 4]}),
    ("cx.jit(m, memory='lots')", "Give a number of bytes", {"cx.jit(m, memory='2GiB')(x)": [3, 8]}),
    ("cx.util.wraps(len, docstr='{name}')", "Pass others as keywords",
     {"cx.util.wraps(len, docstr='{name}', name='a')(lambda: 0).__doc__ == 'a'": True}),
    ("cx.jit(jax.grad(lambda a: jnp.sin(a @ a).sum()), memory=1)(np.eye(64))",
     "Use one in place of JAX's, or give a map its own budget",
     {"f = cx.grad(lambda a: jnp.sin(a @ a).sum()); cx.jit(f, memory='1MB')(np.eye(64))[0, 0]":
      1.0806046}),
    ("cx.vmap(lambda n: n.w)(pair())", "of one member. Return cell[...]",
     {"cx.vmap(lambda n: n.w[...])(pair())": [[1, 2], [3, 4]]}),
    ("kept = []; cx.vmap(kept.append)(pair()); kept[0](x)", "Keep stack[i] instead",
     {"kept = [pair()[1]]; kept[0](x)": [9, 16]}),
    ("cx.jit(lambda: jax.debug.callback(id, w))()", "Pass cell[...], or cx.read(cx.cells(module))",
     {"got = []; cx.jit(lambda: jax.debug.callback(got.append, cx.read(cx.cells(m))))(); "
      "jax.effects_barrier(); got[0]['w']": [1, 2]}),
    ("cx.grad(with_rule(lambda a: a * w[0]))(1.0)", "Read the cell outside the function",
     {"cx.grad(lambda: with_rule(jnp.multiply)(w[0], 1.0), wrt=m)()['w']": [7, 0]}),
    ("cx.grad(m.loss)()", "For the gradient of parameters, use cx.grad(fn, wrt=model)",
     {"cx.grad(m.loss, wrt=m)(x)['w']": [3, 4]}),
    ("cx.grad(Scale.loss)(m, x)", "Pass it as wrt= to cx.grad, or differentiate by its snapshot",
     {"cx.grad(Scale.loss, wrt=m)(m, x)['w']": [3, 4], "cx.grad(Scale.loss)(cx.read(m), x).w":
      [3, 4]}),
    ("cx.grad(m.loss, (0,), wrt=m)", "To get both kinds, put the argument in a Param",
     {"p = cx.Param(x); g = cx.grad(lambda: m.loss(p[...]), wrt=[w, p])(); g['0'], g['1']":
      [[3, 4], [1, 2]]}),
    ("cx.grad(m.loss)(3)", "Pass floats there", {"cx.grad(m.loss)(3.0)": 3}),
    ("cx.grad(m.loss, wrt=[w, cx.Param(1)])(x)", "Give it a float value, or make it a State",
     {"cx.grad(m.loss, wrt=[w, cx.Param(1.0)])(x)['1']": 0,
      "cx.grad(m.loss, wrt=[w, cx.State(1)])(x)['0']": [3, 4]}),
    ("cx.grad(m)(x)", "Reduce it with sum or mean",
     {"cx.grad(lambda x: (m(x).sum(), m(x)), has_aux=True)(x)": [[1, 2], [3, 8]]}),
    ("cx.grad(lambda a, b: m.loss(a.mean() * b.sum()), wrt=m, microbatch=1)(x, jnp.ones(3))",
     "Pass the batch as arguments, and close over other arrays",
     {"b = jnp.ones(3); cx.grad(lambda a: m.loss(a.mean() * b.sum()), wrt=m, microbatch=1)(x)['w']":
      [10.5, 10.5]}),
    ("cx.pure(lambda: m(s[...]), m)({'w': x})", "Add it, as in cx.pure(fn",
     {"cx.pure(lambda: m(s[...]), {'m': m, 's': s})({'m.w': x, 's': 2.0})[0]": [6, 8]}),
    ("cx.jit(lambda: cx.atomic(s.set)(1.0)[1].culprits())()",
     "Return the verdict, and ask it outside",
     {"len(cx.jit(lambda: cx.atomic(s.set)(np.nan)[1])().culprits())": 1}),
    ("cx.jit(lambda: cx.explain(jnp.log, -1.0))()", "explain needs values, so call it outside",
     {"'log' in str(cx.explain(jnp.log, -1.0))": True}),
    ("other = cx.Rng(1); f = lambda: s.set(jnp.log(-jax.random.uniform(rng()))); "
     "cx.atomic(f)()[1].explain(lambda: (f(), other()))",
     "Pass the function of that call, or use cx.explain",
     {"f = lambda: s.set(jnp.log(-jax.random.uniform(rng()))); "
      "'log' in str(cx.atomic(f)()[1].explain(f)), 'log' in str(cx.explain(f))": [True, True]}),
]

MAPS = [
    ("cx.vmap(c.addupdate)(x)", "Return the value as an output and combine it outside",
     {"cx.grad(lambda: (c.addupdate(cx.vmap(m.loss)(x).sum()), c[...])[1], wrt=m)()['w']": [7, 7],
      "add = lambda _, a: (c.addupdate(m.loss(a)), None); "
      "cx.grad(lambda: (cx.scan(add, None, x), c[...])[1], wrt=m)()['w']": [7, 7],
      "cx.grad(lambda: cx.capture(cx.vmap(net), 'mark')(x)[1]['mark'].sum(), wrt=m)()['w']":
      [7, 7]}),
    ("on_mesh(lambda a: (c.addupdate(a[0]), a)[1])(x)",
     "stops the gradient, so it cannot carry a loss",
     {"losses = on_mesh(lambda a: m.loss(a)[None]); "
      "cx.jit(cx.grad(lambda: losses(x).sum(), wrt=replicate(m)))()['w']": [7, 7]}),
    ("cx.vmap(s.set)(x)", "Declare how the writes combine",
     {"s = cx.State(0.0, merge='mean'); cx.vmap(s.set)(x); s[...]": 3.5,
      "s = cx.State(0.0, merge='max'); cx.vmap(s.set)(x); s[...]": 4,
      "cx.scan(lambda _, a: (s.set(a), None), None, x); s[...]": 4}),
    ("cx.vmap(cx.State(0.0, merge='sum').set)(x)", "Write cell.addupdate(x), not cell[...] = x",
     {"s = cx.State(1.0, merge='sum'); cx.vmap(s.addupdate)(x); s[...]": 8}),
    ("cx.vmap(lambda: w[0])()", "Pass an array, or give the size",
     {"cx.vmap(lambda: w[0], axis_size=2)()": [1, 1]}),
    ("t = pair(); cx.vmap(lambda a, b: a[...] * b[...], (0, 1))(t.w, t.w)", "Pick one",
     {"t = pair(); cx.vmap(lambda a, b: a[...] * b[...], 1)(t.w, t.w)": [[1, 9], [4, 16]]}),
    ("cx.vmap(m.loss, out_axes=None)(x)", "on a mapped input. Give it an axis",
     {"cx.vmap(m.loss, out_axes=0)(x)": [9, 12]}),
    ("cx.lmap(m.loss, out_axes=None)(x)", "Return an array, and give it an axis",
     {"cx.lmap(m.loss)(x)": [9, 12]}),
    ("cx.lmap(np.ones)(np.arange(2))", "Pad or cast them",
     {"cx.lmap(lambda n: np.pad(np.ones(n), (0, 1 - n)))(np.arange(2))": [[0], [1]]}),
    ("cx.scan(lambda y, n: (n(y), None), x, [m, Scale(x)])", "cx.Stack.of(layers) for a list",
     {"cx.scan(lambda y, n: (n(y), None), x, cx.Stack.of([m, Scale(x)]))[0]": [9, 32],
      "cx.scan(lambda y, a: (y + a, None), 0.0, w[...])[0]": 3}),
    ("cx.scan(lambda y, a: (y + a, None), jnp.int32(0), x)", "Change the first value, or cast",
     {"cx.scan(lambda y, a: (y + a, None), jnp.float32(0), x)[0]": 7,
      "cx.scan(lambda y, a: ((y + a).astype(int), None), jnp.int32(0), x)[0]": 7}),
    ("cx.shard_map(jnp.negative, in_specs=P('d'), out_specs=P('d'))(x)", "Pass mesh=, or use jax",
     {"on_mesh(jnp.negative)(x)": [-3, -4]}),
    ("on_mesh(lambda n: n(x))(cx.Stack(Scale, 4))", "shard it and use cx.vmap under cx.jit",
     {"t = cx.Stack(Scale, 4); cx.shard(t, lambda *_: split()); "
      "cx.jit(cx.vmap(lambda n: n.loss(x)))(t)": [11] * 4}),
    ("on_mesh(lambda p: p[...])(cx.Param([1.0] * 3))", "Give it one spec that divides it",
     {"on_mesh(lambda p: p[...], None)(replicate(cx.Param([1.0] * 3)))": [1] * 6}),
    ("cx.shard(m, lambda *_: split()); cx.jit(lambda: m(s[...]))()", "Move the cells with cx.shard",
     {"replicate([m, s]); cx.jit(lambda: m(s[...] + 2))()": [2, 4],
      "replicate(m); s = under(jax.set_mesh(mesh()), lambda: cx.State(2.0)); "
      "cx.jit(lambda: m(s[...]))()": [2, 4]}),
    ("t = averaged(); cx.vmap(lambda i, a: t[i].s.set(a))(np.arange(2), x)",
     "over the rows themselves, as in cx.vmap(fn)(stack[ids])",
     {"t = averaged(); cx.vmap(lambda n, a: n.s.set(a))(t[[1, 0]], x); t.s[...]": [4, 3]}),
    ("f = lambda a: lax.while_loop(lambda y: y < 5, lambda y: (s.addupdate(1), y + 1)[1], a); "
     "jax.vmap(f)(x)", "Use cx.vmap, cx.jacfwd or cx.hessian",
     {"s = cx.State(0, merge='sum'); "
      "cx.vmap(lambda a: lax.while_loop(lambda y: y < 5, lambda y: (s.addupdate(1), y + 1)[1], a))"
      "(x); s[...]": 3}),
]

CAPTURE = [
    ("cx.patch(net, {'mark': jnp.sum})(x)", "Give it the same structure, shapes and",
     {"cx.patch(net, {'mark': lambda y: jnp.broadcast_to(y.sum(), y.shape)})(x)": [11, 11]}),
    ("cx.capture(net, 'inner')(x, skip=True)", "pass it through an nn.Identity",
     {"cx.capture(net, 'mark')(x, skip=True)[1]['mark']": [3, 4]}),
    ("cx.capture(lambda: Net(m)(net(x)), 'mark')()", "Hold both in one module",
     {"cx.capture(Net(net), 'inner.mark')(x)[1]['inner.mark']": [3, 8]}),
    ("cx.capture(cx.grad(net.loss, wrt=m, microbatch=1), 'mark')(x)",
     "Apply it inside",
     {"loss = lambda x: cx.capture(net, 'mark')(x)[1]['mark'].sum(); "
      "cx.grad(loss, wrt=m, microbatch=1)(x)['w']": [3.5, 3.5]}),
    ("both = cx.Stack.of([Net(Scale()), Net(Scale())]); "
     "cx.jit(cx.capture(Net(both).pick, '**.mark'))(1, x)", "or use a Python index",
     {"both = cx.Stack.of([Net(Scale()), Net(Scale(x))]); "
      "cx.jit(lambda i: cx.capture(both[i], 'mark')(x))(1)[1]['mark']": [9, 16],
      "both = cx.Stack.of([Net(Scale()), Net(Scale(x))]); "
      "cx.capture(lambda: Net(both).pick(1, x), '**.mark')()[1]['inner.1.mark']": [9, 16]}),
    ("f = jax.jit(lambda n: n(x)); twins = cx.read(Net([net, Net(Scale())])); "
     "cx.capture(twins.each, '**.mark')(f)", "Use the live model",
     {"f = cx.jit(lambda n: n(x)); "
      "cx.capture(Net([net, Net(Scale(x))]).each, '**.mark')(f)[1]['inner.1.mark']": [9, 16]}),
    ("cx.capture(cx.grad(net.loss), 'mark', gradients=True, reduce=m)(x)",
     "Read the cell beforehand, or use it on the result",
     {"v = w[...]; "
      "cx.capture(cx.grad(net.loss), 'mark', gradients=True, reduce=v.__mul__)(x)[1]['mark']":
      [1, 2],
      "m(cx.capture(cx.grad(net.loss), 'mark', gradients=True)(x)[1]['mark'])": [1, 2]}),
    ("cx.replace(cx.Stack(Scale, 2), '1.w', lambda _: 0)", "or hold them in a list",
     {"cx.replace(pair(), '*.w', lambda w: cx.Param(-w[...])).w[...]": [[-1, -2], [-3, -4]],
      "cx.replace([m, Scale()], '1.w', lambda _: cx.Param(x))[1](x)": [9, 16]}),
]

TRAINING = [
    ("cx.Optimizer(m, sgd).minimize(cx.read(m).loss, x)", "Call the live model in the loss",
     {"cx.Optimizer(m, sgd).minimize(m.loss, x); w[...]": [-2, -2]}),
    ("cx.Optimizer([cx.view(Scale(), stop_gradient=True), m], sgd)", "only the part that trains",
     {"cx.Optimizer(m, sgd).minimize(lambda: m.loss(cx.view(Scale(), stop_gradient=True)(x))); "
      "w[...]": [-2, -6]}),
    ("cx.apply_if_finite(sgd, -1)", "For no limit, pass None",
     {"cx.Optimizer(m, cx.apply_if_finite(sgd, None)).update({'w': x * np.nan}); w[...]": [1, 2]}),
    ("cx.SlowModel({'_phase': w}, every=2)", "Rename that cell",
     {"cx.cells(cx.SlowModel({'phase': w}, every=2))['phase'][...]": [1, 2]}),
    ("cx.Metric().add(np.arange(6).reshape(2, 3), x > 3)", "a mask of rows needs mask[:, None]",
     {"k = cx.Metric(); k.add(np.arange(6).reshape(2, 3), (x > 3)[:, None]); cx.metrics([k])['0']":
      4}),
    ("k = cx.Metric(); cx.vmap(lambda _: cx.metrics([k]))(x)", "so call it outside every transform",
     {"k = cx.Metric(); cx.vmap(k.add)(x); cx.metrics([k])['0']": 3.5}),
    ("cx.Normalize('meanstd').update(x * 1j)", "Split complex ones into two features",
     {"cx.Normalize('meanstd', shape=2)(np.stack([(z := x * 1j).real, z.imag], -1), True)[0]":
      [0, 3.5]}),
    ("cx.Normalize('meanstd').update(np.ma.masked_array(x, [0, 1]))",
     "as with array.filled(np.nan)",
     {"cx.Normalize('meanstd')(np.ma.masked_array(x, [0, 1]).filled(np.nan), True)[0]": 3}),
]

LAYERS = [
    ("nn.Dropout(0.5, rng=jax.random.key(0))", "Pass cx.Rng(seed_or_key)",
     {"nn.Dropout(0.5, rng=cx.Rng(jax.random.key(0))).rng() == rng()": True}),
    ("cx.jit(nn.Dropout(1, rng=rng))(x, train=True)", "Under jit, pass static_argnames=",
     {"cx.jit(nn.Dropout(1, rng=rng), static_argnames='train')(x, train=True)": [0, 0]}),
    ("cx.read(nn.Dropout(0.5, rng=rng))(x, train=True)", "Call the live model, or use cx.pure",
     {"d = nn.Dropout(0.5, rng=rng); "
      "cx.pure(d, d)(cx.read(cx.cells(d)), x, train=True)[0] - d(x, train=True)": [0, 0]}),
    ("nn.BatchNorm(2)(x, train=True)", "Pass a batch, or train=False",
     {"nn.BatchNorm(1, eps=0)(x[:, None], train=True)": [[-1], [1]],
      "nn.BatchNorm(2, eps=0)(x, train=False)": [3, 4]}),
    ("cx.vmap(lambda a: nn.BatchNorm(1)(a, train=True))(x[:, None])", "the map one axis_name",
     {"n = nn.BatchNorm(1, eps=0, axis_name='d'); "
      "cx.jit(cx.vmap(lambda a: n(a, train=True), axis_name='d'))(x[:, None])": [[-1], [1]]}),
    ("nn.max_pool(x[:, None] > 3, (2,))", "Use x.astype()",
     {"nn.max_pool((x[:, None] > 3).astype(int), (2,))": [[1]]}),
    ("nn.GRUCell(2, 2, rng=rng)(x, 0.0)", "To start from zeros, pass state=None",
     {"g = cx.jit(nn.GRUCell(2, 2, rng=rng)); g(x, None) - g(x, x * 0)": [0, 0]}),
    ("summing(stride=2, padding='same')", "Give numbers, such as padding=",
     {"summing(stride=2, padding=(1,))(x[:, None])": [[7]]}),
    ("summing()(x[:, None])", "Pass a larger x, or change padding",
     {"summing(padding=1)(x[:, None])": [[7], [7]]}),
    ("averaging()(x[1:, None], x[:, None], causal=True)",
     "such as jnp.tri(T, S, S - T, dtype=bool)",
     {"averaging()(x[1:, None], x[:, None], mask=jnp.tri(1, 2, 2 - 1, dtype=bool))": [3.5]}),
    ("averaging()(x[:, None], mask=np.float32([[0, -np.inf], [0, 0]]))", "pass mask == 0",
     {"averaging()(x[:, None], mask=np.float32([[0, -np.inf], [0, 0]]) == 0)": [3, 3.5]}),
    ("averaging()(np.float32([[[3], [4]]] * 3), mask=np.tri(3, 2, dtype=bool))",
     "For a mask of the keys, pass mask[..., None, :]",
     {"averaging()(np.float32([[[3], [4]]] * 3), mask=np.tri(3, 2, dtype=bool)[..., None, :])":
      [3, 3] + [3.5] * 4}),
    ("nn.MultiheadAttention(8, 2, rng=rng, implementation='cudnn')", "Change heads, or leave out",
     {"nn.MultiheadAttention(8, 1, rng=rng, implementation='cudnn').in_proj_weight.shape":
      [24, 8]}),
]

FILES = [
    ("cx.save('f', {'w': x})", "For plain arrays, use cx.wrap",
     {"cx.save('f', cx.wrap({'w': x})); stored()['w']": [3, 4]}),
    ("cx.save('f', {'w': w, 'step': 7})", "Keep a number in a cx.State, a key in a cx.Rng",
     {"cx.save('f', {'w': w, 'step': cx.State(7)}); stored()['step']": 7}),
    ("cx.jit(lambda: cx.save('f', m))()", "works on values, so call it outside",
     {"cx.save('f', m); stored()['w']": [1, 2]}),
    ("cx.save('.', m)", "Give the name of a file to save to",
     {"cx.save('./f', m); stored()['w']": [1, 2]}),
    ("cx.load('.', m)", "Give a .safetensors file, or the index.json",
     {"cx.save('f', Scale(x)); cx.load(index_of(w='f'), m); w[...]": [3, 4]}),
    ("cx.load(index_of(w='f'), m)", "Fetch the whole set into one folder",
     {"index = index_of(w='f'); cx.save('f', Scale(x)); cx.load(index, m); w[...]": [3, 4]}),
    ("cx.save('f', m, rename={'w': 'v'})", "pass rename=lambda name: names.get(name, name)",
     {"cx.save('f', [m, c], rename=lambda n: {'0.w': 'v'}.get(n, n)); "
      "stored()['v'][0], stored()['1']":
      [1, 0]}),
    ("cx.save('f', m, convert=lambda name, array: None)", "Return the array to keep it",
     {"cx.save('f', [w, c], convert=lambda name, a: a if name == '0' else {}); "
      "[*stored().values()]":
      [[1, 2]]}),
    ("cx.save('f', m, convert=lambda name, array: array.astype(str))", "Use astype",
     {"cx.save('f', m, convert=lambda name, array: array.astype('int8')); stored()['w']": [1, 2]}),
    ("cx.save('f', m, convert=lambda _, a, n=iter(range(9)): np.ones(next(n)))",
     "keep no state in it",
     {"cx.save('f', m, convert=lambda _, a: np.ones(1)); stored()['w']": [1]}),
    ("cx.save('f', [w, c], rename=lambda name: 'a')", "Give None for one",
     {"cx.save('f', [w, c], rename={'0': 'a'}.get); stored()['a']": [1, 2]}),
    ("cx.save('f', [w, c], convert=lambda name, a: {'a': a})", "Give each array a name of its own",
     {"cx.save('f', [w, c], convert=lambda name, a: {'a' + name: a}); stored()['a0']": [1, 2]}),
    ("cx.save('f', m, rename=lambda name: None)", "Have them return a name and an array",
     {"cx.save('f', m, rename=str.upper); stored()['W']": [1, 2]}),
    ("cx.save('f', {'__metadata__': w})", "Rename that array",
     {"cx.save('f', {'__metadata__': w}, rename=lambda name: 'w'); stored()['w']": [1, 2]}),
    ("cx.save('f', m, metadata={1: 2})", "Use str(key), or a list of [key, value] lists",
     {"cx.save('f', m, metadata={'1': 2}); cx.load_metadata('f')['1']": 2}),
    ("cx.save('f', m, metadata={'a': (1, 2)})", "Use list(...)",
     {"cx.save('f', m, metadata={'a': list((1, 2))}); cx.load_metadata('f')['a']": [1, 2]}),
    ("cx.save('f', m, metadata={'a': s})", "Use cell[...] for a scalar's value",
     {"cx.save('f', m, metadata={'a': s[...]}); cx.load_metadata('f')['a']": 0}),
    ("cx.save('f', m, metadata={'a': x})", "Use .tolist() for real numbers",
     {"cx.save('f', m, metadata={'a': x.tolist()}); cx.load_metadata('f')['a']": [3, 4]}),
    ("cx.save('f', m, metadata={'a': Path('b')})", "Use dicts with string keys, lists, strings",
     {"cx.save('f', m, metadata={'a': 'b'}); cx.load_metadata('f') == {'a': 'b'}": True}),
    ("d = {'a': 1}; d['d'] = d; cx.save('f', m, metadata=d)", "Give a flat copy",
     {"cx.save('f', m, metadata={'a': 1}); cx.load_metadata('f')['a']": 1}),
    ("cx.save('f', m, metadata={'a': 1}); cx.save('g', {'c': c}, metadata={'a': 2}); "
     "cx.load_metadata(index_of(w='f', c='g'))", "Give load_metadata one of those files",
     {"cx.save('g', {'c': c}, metadata={'a': 2}); cx.load_metadata('g')['a']": 2}),
    ("cx.save('f', {'v': cx.Param(x), 'c': c}); cx.load('f', m)", "rename= maps names to paths",
     {"cx.save('f', {'v': cx.Param(x), 'c': c}); "
      "cx.load('f', m, rename=lambda name: name.replace('v', 'w'), strict=False); w[...]": [3, 4]}),
    ("cx.save('f', [cx.Param(x), w]); cx.load('f', [w, c])",
     "to load the rest, and leave those cells",
     {"cx.save('f', [cx.Param(x), w]); "
      "cx.load('f', [w, c], strict=False, rename=lambda name: None if name in ['1'] else name); "
      "w[0], c[...]": [3, 0]}),
    ("cx.save('f', [cx.Param(1e5)]); cx.load('f', [cx.Param(np.float16(0))], cast=True)",
     "Give that cell a wider dtype", {"cx.save('f', [cx.Param(1e5)]); cx.load('f', [c]); c[...]":
      1e5}),
]
# fmt: on

CASES = [*CELLS, *TREES, *STACKS, *TRANSFORMS, *MAPS, *CAPTURE, *TRAINING, *LAYERS, *FILES]

# Words of the advice that has no row, by the reason.
WITHOUT_A_ROW = {
    "tests/test_jax_errors.py follows it": [
        "use cx.pure(fn, model)(values) in place of cx.write",
        "Use cx.grad or cx.vjp, or read the cell outside",
        "Use cx.shard_map, with the cells on its mesh",
    ],
    "tests/program/test_primitives.py follows it": ["cx.read(model), taken inside the loss"],
    "A row follows the same advice from another error": [
        "that made it. Create it beforehand",
        "that writes to cells. Use cx.vmap",
        "Move them to one mesh with cx.shard",
    ],
    "It needs a GPU, its compiler or several processes": [
        "Cast the inputs, and call cx.view",
        "Make the inputs smaller, or shard them",
        "This backend gives no memory figures",
        "Call the step under jax.set_mesh(mesh)",
        "Pass the step to cx.inspect, or call its lower()",
        "Save the state and the batch",
        "with Orbax, and restore it",
    ],
    "It needs 100 MB of metadata": ["Put large data in the tree"],
    "It is not a change to a call of ours": [
        "Upgrade cellax",
        "Unset JAX_SCAN3",
        "Make a new Optimizer.",
        "Use a local file",
        "Load again",
        "Copy it again",
        "Fetch the set again",
        "Take that out",
    ],
}
