"""A model has the same blocks, names and shapes on every version of Python.

Each compiles comprehensions, generators, loops and handlers in its own way. The expected values
here follow from the source alone, and `make test-oldest test-newest` checks them at both ends.
"""

import contextlib
import textwrap

import pytest
import torch
from torch import nn

from distill import merge
from tests.by_hand import close
from tests.models import Net

BATCH, STEPS, WIDTH = 2, 3, 4
ONCE, EVERY_STEP = (BATCH, WIDTH), (BATCH, STEPS, WIDTH)


def model_from(body):
    """A model whose `forward` is `body`. It has `rows` of the input, and `h`, the first one."""
    source = "rows = x.unbind(1)\nh = rows[0]\n" + textwrap.dedent(body).strip() + "\nreturn h"
    names = {"torch": torch, "contextlib": contextlib}
    exec("def forward(self, x):\n" + textwrap.indent(source, "    "), names)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
    return Net(names["forward"], layers=layers, cell=nn.Linear(WIDTH, WIDTH), act=nn.Tanh())


def assert_structure(body, blocks, shapes):
    """Check the kinds of block, and that each name has its shape and a plain hook's values."""
    model, x = model_from(body), torch.rand(BATCH, STEPS, WIDTH)
    merged = merge(model, model, x)
    kinds = [block.kind for block in merged.blocks if not block.name.startswith("teacher_")]
    assert sorted(kinds) == sorted(["main", *blocks])
    for name, shape in shapes.items():
        assert merged.variables[name].shape == shape, name
        calls = []
        hook = model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, calls=calls: calls.append(output)
        )
        model(x)
        hook.remove()
        expected = calls[0] if shape == ONCE else torch.stack(calls, 1)
        for found in merged.fetch([name, f"teacher_{name}"], x).values():
            close(found, expected)


# Each has a call for `{call}`, and a `for` clause for `{each}`.
EXPRESSIONS = [
    "torch.cat(tuple({call} {each}), 1)",
    "list({call} {each})",
    "set({call} {each})",
    "frozenset({call} {each})",
    "sum({call} {each})",
    "any({call} is None {each})",
    "all({call} is not None {each})",
    "max(({call} {each}), key=id)",
    "list(zip(({call} {each}), range(9)))",
    "tuple(map(torch.relu, ({call} {each})))",
    "(*({call} {each}),)",
    "[{call} {each}]",
    "[{call} {each} if h is not None]",
    "{{{call} {each}}}",
    "{{{call}: 0 {each}}}",
    "[(h := {call}) {each}]",
    "tuple(tuple({call} {each}))",
    "tuple([{call} {each}])",
    "tuple({call} {each}) if h is not None else ()",
    "tuple(\n    {call}\n    {each}\n)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_over_layers_is_no_block(expression):
    code = expression.format(call="layer(h)", each="for layer in self.layers")
    assert_structure(f"y = {code}\nself.act(h)", [], {"layers.0": ONCE, "act": ONCE})


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_over_steps_is_one_loop(expression):
    code = expression.format(call="self.cell(row)", each="for row in self.act(x).unbind(1)")
    model, x = model_from(f"y = {code}"), torch.rand(BATCH, STEPS, WIDTH)
    merged = merge(model, model, x)
    assert [block.name for block in merged.blocks if "teacher" not in block.name] == [
        "main",
        "loop",
    ]
    assert merged.variables["act"].block == "main"
    for found in merged.fetch(["cell", "teacher_cell"], x).values():
        close(found, model.cell(model.act(x)))


@pytest.mark.parametrize(
    "body",
    [
        "for row in rows:\n    tuple(layer(row) for layer in self.layers)",
        "for t in range(3):\n    [self.layers[i](x[:, t]) for i in range(2)]",
        "for t in range(3):\n    tuple(self.layers[i](x[:, t]) for i in range(2))",
        "for i in range(3):\n    row = rows[i]\n    [self.layers[i](row) for i in range(2)]",
        "for _ in range(3):\n    [_(h) for _ in self.layers]",
        "for t in range(3):\n    h = h * t\n    [layer(h) for layer in self.layers]",
        "for t in range(3):\n    h = h * t\n    sum(layer(h) for layer in self.layers)",
        "for t in range(3):\n    [f(x[:, t : t + 1][:, 0]) for f in self.layers[:2]]",
        "[[layer(row) for layer in self.layers] for row in rows]",
        "[layer(row) for row in rows for layer in self.layers]",
        "[layer(row) for layer in self.layers for row in rows]",
        "tuple(tuple(layer(row) for row in rows) for layer in self.layers)",
        "for i in range(2):\n    [self.layers[i](row) for row in rows]",
        "for i in range(2):\n    tuple(self.layers[i](row) for row in rows)",
        "for i in range(2):\n    [getattr(self.layers, str(i))(row) for row in rows]",
        "for i in range(2):\n    [group[i](row) for group, row in zip([self.layers] * 3, rows)]",
        "[[self.layers[i](row) for row in rows] for i in range(2)]",
    ],
)
def test_layers_and_steps_nested_either_way_give_one_step_axis(body):
    assert_structure(body, ["loop"], {"layers.0": EVERY_STEP, "layers.1": EVERY_STEP})


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(2):\n    h = (lambda y: self.layers[i](y))(h)",
        "for i in range(2):\n    h = self.layers[i : i + 1][0](h)",
        "layers = self.layers\nfor i in range(2): h = layers[i](h)",
        "for i, layer in enumerate(self.layers): h = layer(h)",
        "for _, _, layer in zip(rows, rows, self.layers):\n    h = layer(h)",
        "tuple(layer(h) for layer in self.layers[" + "x.ndim - x.ndim + " * 30 + "0 :])",
        "i = -1\nwhile (i := i + 1) < 2:\n    h = self.layers[i](h)",
        "for layer in self.layers:\n    with contextlib.nullcontext():\n        h = layer(h)",
    ],
)
def test_a_statement_over_layers_is_no_block(body):
    assert_structure(body, [], {"layers.0": ONCE, "layers.1": ONCE})


# In each, `cell` runs at every step, and `act` once after the loop.
STATEMENTS = {
    "for and else": """
        for row in rows:
            h = self.cell(row)
        else:
            self.act(h)
        """,
    "the last step before a break": """
        for t in range(9):
            if t < 2:
                h = self.cell(h)
            elif t == 2:
                h = self.cell(h)
                break
        self.act(h)
        """,
    "the last step before a break, in a while": """
        t = 0
        while t < 9:
            t += 1
            if t < 3:
                h = self.cell(h)
                continue
            if t == 3:
                h = self.cell(h)
                break
        self.act(h)
        """,
    "while and else, with a walrus": """
        waiting = iter(rows)
        while (row := next(waiting, None)) is not None:
            h = self.cell(row)
        else:
            self.act(h)
        """,
    "while True": """
        t = 0
        while True:
            t += 1
            h = self.cell(h)
            if t == 1:
                continue
            if t == 3:
                break
        self.act(h)
        """,
    "a handler that ends the loop": """
        waiting = iter(rows)
        while True:
            try:
                row = next(waiting)
            except StopIteration:
                break
            h = self.cell(row)
        self.act(h)
        """,
    "steps in a handler": """
        for row in rows:
            try:
                h = {}["missing"]
            except KeyError:
                h = self.cell(row)
        self.act(h)
        """,
    "steps in a finally": """
        for row in rows:
            try:
                h = row
            finally:
                h = self.cell(h)
        self.act(h)
        """,
    "a loop in a handler": """
        try:
            h = {}["missing"]
        except KeyError:
            for row in rows:
                h = self.cell(row)
        self.act(h)
        """,
    "a handler after the loop": """
        try:
            t = 0
            while t < 9:
                h = self.cell(rows[t])
                t += 1
        except IndexError:
            self.act(h)
        """,
    "a retry": """
        for attempt in range(2):
            try:
                h = [self.cell(row) for row in rows][0]
                return self.act(h)
            except MemoryError:
                continue
        """,
    "with": """
        with contextlib.nullcontext():
            for t, row in enumerate(rows):
                with contextlib.nullcontext():
                    h = self.cell(row)
                    if t:
                        continue
            self.act(h)
        """,
    "match": """
        for t, row in enumerate(rows):
            match t:
                case 0:
                    h = self.cell(row)
                case _:
                    h = self.cell(row + h)
        self.act(h)
        """,
    "yield from": """
        def steps():
            yield from (self.cell(row) for row in rows)
        self.act(list(steps())[0])
        """,
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_a_statement_over_steps_is_one_loop(name):
    assert_structure(STATEMENTS[name], ["loop"], {"cell": EVERY_STEP, "act": ONCE})


@pytest.mark.parametrize(
    "test",
    [
        "any(layer(h).abs().sum() >= 0 for layer in self.layers)",
        "all(layer(h).abs().sum() >= 0 for layer in self.layers)",
        "all([layer(h).abs().sum() >= 0 for layer in self.layers])",
        "all([value >= 0 for value in h[0].tolist()])",
        "h.sum().item() > sum([-n for n in (1, 2)])",
        "h.sum().item() > len(tuple(n for n in ())) - 1",
        "h.min() >= 0 and h.max() <= 1",
    ],
)
def test_a_test_on_values_is_one_branch(test):
    model = model_from(f"if {test}:\n    h = self.cell(h)\nself.act(h)")
    merged = merge(model, model, torch.rand(BATCH, STEPS, WIDTH))
    assert [block.name for block in merged.blocks if "teacher" not in block.name] == ["main", "if"]
    assert (merged.variables["cell"].block, merged.variables["act"].block) == ("if", "main")


@pytest.mark.parametrize("brackets", ["[{}]", "tuple({})"])
def test_a_filter_on_values_is_a_branch_in_its_loop(brackets):
    body = brackets.format("self.cell(row) for row in rows if row.sum() >= 0")
    assert_structure(body, ["loop", "branch"], {"cell": EVERY_STEP})


def test_a_while_test_on_values_is_no_branch():
    body = "n = torch.zeros(())\nwhile n < 3:\n    h = self.cell(h)\n    n = n + 1"
    assert_structure(body, ["loop"], {"cell": EVERY_STEP})


def test_a_function_long_enough_for_wide_jumps():
    padding = "\n".join(f"    v{n} = {n} + len(rows)" for n in range(300))
    body = f"for i in range(2):\n{padding}\n    tuple(self.layers[i](row) for row in rows)"
    assert_structure(body, ["loop"], {"layers.0": EVERY_STEP})


def test_a_builtin_that_the_model_has_replaced():
    body = "tuple = sum\nh = tuple(layer(h) for layer in self.layers)"
    assert_structure(body, [], {"layers.0": ONCE})
