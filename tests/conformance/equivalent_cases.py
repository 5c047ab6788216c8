"""Ops that JAX cannot run on XLA's CPU backend. The answers are that backend's for another module, which means the same."""

import itertools

import ml_dtypes
import numpy as np
from collective_cases import braces, draw, module, spell
from corpus import run_on_xla

# An element type, and an awkward shape for it.
OPERANDS = [("f32", []), ("bf16", [0, 3]), ("s8", [1031]), ("c64", [3, 1, 2]), ("pred", [7]), ("u64", [2, 5])]


def add(corpus, name, arguments, lines, equivalent_lines, computations="", partitions=1):
    replicas = len(arguments[0]) // partitions
    results = run_on_xla(module(arguments, equivalent_lines), replicas, partitions, arguments)
    corpus.add(
        name, module(arguments, lines).replace("ENTRY", computations + "ENTRY"), arguments, results,
        oracle="equivalent", tolerance=0, replicas=replicas, partitions=partitions,
    )  # fmt: skip


def dynamic_roots(corpus, rng):
    """The equivalent gathers every member's array, and takes the root's."""
    groups = "replica_groups={{4,0,2},{1,5,3}}"
    for type_name, shape in OPERANDS:
        arrays = [draw(rng, type_name, [6, *shape]), draw(rng, "f32", [6, 2])]
        roots = np.empty([6, 2], np.int32)
        roots[::2], roots[1::2] = rng.permutation(3)[:2], rng.permutation(3)[:2]
        both = f"({', '.join(map(spell, arrays))})"
        equivalent = ["zero = s32[] constant(0)"]
        for i, array in enumerate(arrays):
            row, sizes = spell(array[:, None]), ",".join(map(str, [1, *array.shape[1:]]))
            equivalent += [
                f"own{i} = {row} reshape(x{i})",
                f"all{i} = {spell(array[:, None].repeat(3, 1))} all-gather(own{i}), {groups}, dimensions={{0}}",
                f"listed{i} = s32[1] slice(x2), slice={{[{i}:{i + 1}]}}",
                f"root{i} = s32[] reshape(listed{i})",
                f"row{i} = {row} dynamic-slice(all{i}, root{i}{', zero' * (array.ndim - 1)}), dynamic_slice_sizes={{{sizes}}}",
                f"y{i} = {spell(array)} reshape(row{i})",
            ]
        line = f"ROOT y = {both} collective-broadcast(x0, x1, x2), {groups}, has_dynamic_root=true"
        add(
            corpus,
            f"collectives/dynamic-root-{type_name}",
            [*arrays, roots],
            [line],
            [*equivalent, f"ROOT y = {both} tuple(y0, y1)"],
        )


def dynamic_roots_of_unequal_groups(corpus, rng):
    """The equivalent is given each device's source, which is past the end for the device that is in no group."""
    x, groups = draw(rng, "f32", [6, 3]), [[5, 0, 3], [4, 1]]
    roots, sources = np.zeros([6, 1], np.int32), np.full([6], 6, np.int32)
    for group, root in zip(groups, [2, 1]):
        roots[group], sources[group] = root, group[root]
    line = f"ROOT y = f32[3] collective-broadcast(x0, x1), replica_groups={braces(groups)}, has_dynamic_root=true"
    equivalent = [
        "own = f32[1,3] reshape(x0)",
        "all = f32[6,3] all-gather(own), replica_groups={}, dimensions={0}",
        "nothing = f32[] constant(0)",
        "padded = f32[7,3] pad(all, nothing), padding=0_1x0_0",
        "zero = s32[] constant(0)",
        "row = f32[1,3] dynamic-slice(padded, x2, zero), dynamic_slice_sizes={1,3}",
        "ROOT y = f32[3] reshape(row)",
    ]
    add(corpus, "collectives/dynamic-root-of-unequal-groups", [x, roots, sources], [line], equivalent)


def crossed_channels(corpus, rng):
    """Two messages are under way, and no receive has a send's channel. The equivalent is two permutes."""
    arguments, message = [draw(rng, "f32", [4, 3]) for _ in range(2)], "(f32[3], u32[], token[])"
    pairs = ["{{0,1},{1,2},{2,3}}", "{{3,0},{0,2}}"]
    routes = [f'frontend_attributes={{_xla_send_recv_source_target_pairs="{it}"}}' for it in pairs]
    lines, equivalent, result = ["token = token[] after-all()"], [], "ROOT y = (f32[3], f32[3]) tuple(y0, y1)"
    for i in 0, 1:
        lines += [
            f"send{i} = {message} send(x{i}, token), channel_id={1 + i}, {routes[i]}",
            f"sent{i} = token[] send-done(send{i}), channel_id={1 + i}",
        ]
    for i in 1, 0:
        lines += [
            f"receive{i} = {message} recv(token), channel_id={4 - i}, {routes[i]}",
            f"received{i} = (f32[3], token[]) recv-done(receive{i}), channel_id={4 - i}",
            f"y{i} = f32[3] get-tuple-element(received{i}), index=0",
        ]
        equivalent += [
            f"y{i} = f32[3] collective-permute(x{i}), source_target_pairs={pairs[i]}, channel_id={1 + i}"
        ]
    add(
        corpus,
        "collectives/crossed-channels",
        arguments,
        [*lines, result],
        [*equivalent, result],
        partitions=4,
    )


def messages(corpus, rng):
    """The equivalent is a permute. One device sends nothing, and one receives nothing."""
    for type_name, shape in OPERANDS:
        x = draw(rng, type_name, [5, *shape])
        order = rng.permutation(5)
        pairs = braces(itertools.pairwise(order))
        route = f'frontend_attributes={{_xla_send_recv_source_target_pairs="{pairs}"}}'
        permute, message = (
            f"ROOT y = {spell(x)} collective-permute(x0), source_target_pairs={pairs}",
            f"({spell(x)}, u32[], token[])",
        )

        exchange = f"""exchange {{
  data = {spell(x)} parameter(0)
  token = token[] parameter(1)
  received = {message} recv(token), {route}
  sent = {message} send(data, token), {route}
  ROOT both = ({message}, {message}) tuple(sent, received)
}}

"""
        lines = [
            "token = token[] after-all()",
            f"start = (({spell(x)}, token[]), ({message}, {message}), s32[]) async-start(x0, token), calls=exchange",
            f"done = ({message}, {message}) async-done(start)",
            f"received = {message} get-tuple-element(done), index=1",
            f"ROOT y = {spell(x)} get-tuple-element(received), index=0",
        ]
        add(corpus, f"collectives/async-recv-{type_name}", [x], lines, [permute], exchange)

        lines = [
            "token = token[] after-all()",
            f"receive = {message} recv(token), channel_id=1, {route}",
            f"send = {message} send(x0, token), channel_id=2, {route}",
            f"received = ({spell(x)}, token[]) recv-done(receive), channel_id=1",
            "sent = token[] send-done(send), channel_id=2",
            f"ROOT y = {spell(x)} get-tuple-element(received), index=0",
        ]
        add(
            corpus,
            f"collectives/channels-that-differ-{type_name}",
            [x],
            lines,
            [f"{permute}, channel_id=1"],
            partitions=5,
        )


def bitcasts_to_pred(corpus):
    """JAX hands XLA a module as StableHLO, where a `pred` has one bit. The equivalent compares each byte with zero."""
    for type_name, dtype in ("u8", np.uint8), ("s8", np.int8):
        x = np.arange(256).astype(dtype).reshape(2, 1, 128)
        result = "ROOT y = s32[1,128] convert(truth)"
        equivalent = [
            f"zero = {type_name}[] constant(0)",
            f"zeros = {spell(x)} broadcast(zero), dimensions={{}}",
            "truth = pred[1,128] compare(x0, zeros), direction=NE",
        ]
        lines = ["truth = pred[1,128] bitcast-convert(x0)", result]
        add(corpus, f"local/bitcast-to-pred-{type_name}", [x], lines, [*equivalent, result])


def unsigned_floats(corpus):
    """XLA's CPU backend only converts `f8e5m3fnu`. The equivalent computes in `f32` and rounds, as it does for the other floats of 8 bits."""
    values = np.arange(255, dtype=np.uint8).view(ml_dtypes.float8_e5m3fnu).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    ends = [values[-1] * 1.01, values[-1] * 1.3, 1e-9, -1e-9, -1, -0.0, np.inf, -np.inf, np.nan]
    x = np.float32([[*values, *ties, *ties * 1.001, *ends]])
    wide, narrow, ops = spell(x), spell(x).replace("f32", "f8e5m3fnu"), ["add", "multiply", "maximum"]
    arguments = [x, np.roll(x, 300, axis=1)]

    # The bytes between the two conversions keep XLA from skipping a rounding.
    def rounded(name):
        return [
            f"{name}_bytes = {wide.replace('f32', 'u8')} bitcast-convert({name})",
            f"{name}_again = {narrow} bitcast-convert({name}_bytes)",
            f"{name}_wide = {wide} convert({name}_again)",
        ]

    first = [f"a = {narrow} convert(x0)", f"b = {narrow} convert(x1)", *rounded("a"), *rounded("b")]
    lines, equivalent = list(first), list(first)
    for op in ops:
        lines += [f"{op} = {narrow} {op}(a, b)", *rounded(op)]
        equivalent += [
            f"{op}_exact = {wide} {op}(a_wide, b_wide)",
            f"{op} = {narrow} convert({op}_exact)",
            *rounded(op),
        ]
    results = ["a", *ops]
    result = (
        f"ROOT y = ({', '.join([wide] * len(results))}) tuple({', '.join(f'{it}_wide' for it in results)})"
    )
    add(corpus, "local/type-float8_e5m3fnu", arguments, [*lines, result], [*equivalent, result])


def add_all(corpus, seed):
    rng = np.random.default_rng(seed)
    dynamic_roots(corpus, rng)
    messages(corpus, rng)
    bitcasts_to_pred(corpus)
    unsigned_floats(corpus)
    dynamic_roots_of_unequal_groups(corpus, rng)
    crossed_channels(corpus, rng)
