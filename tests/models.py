"""Small models that several test files use."""

import copy

import torch
from torch import nn
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan


class Net(nn.Module):
    """A model from a function `(self, *inputs)` and the members that it uses."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class MLP(nn.Module):
    def __init__(self, hidden=6, classes=3):
        super().__init__()
        self.first = nn.Linear(4, hidden)
        self.norm = nn.BatchNorm1d(hidden)
        self.relu = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x):
        return self.head(self.drop(self.relu(self.norm(self.first(x)))))


class TwoCells(nn.Module):
    """Two convolutions, then two cells whose loop reads a variable from outside it."""

    def __init__(self, width, kernel=3):
        super().__init__()
        self.conv1 = nn.Conv1d(4, width, kernel, padding="same")
        self.conv2 = nn.Conv1d(width, width, kernel, padding="same")
        self.cell = nn.LSTMCell(width, width)
        self.cell2 = nn.GRUCell(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        features = self.conv2(self.conv1(x.transpose(1, 2)).relu())
        context = features.mean(2)
        state = hidden = None
        for t in range(x.shape[1]):
            state = self.cell(features[:, :, t] + context, state)
            hidden = self.cell2(state[0], hidden)
        return self.head(hidden)


class TorchOps:
    cond = staticmethod(torch.cond)
    while_loop = staticmethod(torch.while_loop)
    scan = staticmethod(scan)
    map = staticmethod(map_op)


class PythonOps:
    """The four control-flow ops by their definitions."""

    @staticmethod
    def cond(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    @staticmethod
    def while_loop(test, body, carry):
        while test(*carry):
            carry = body(*carry)
        return carry

    @staticmethod
    def scan(combine, carry, xs, reverse=False):
        ys = []
        for x in xs.flip(0) if reverse else xs:
            carry, y = combine(carry, x)
            ys.append(y)
        return carry, torch.stack(ys[::-1] if reverse else ys)

    @staticmethod
    def map(function, xs, *shared):
        return torch.stack([function(x, *shared) for x in xs])


def with_python_ops(*models):
    """Copies of models that have an `ops` attribute, for running by hand."""
    copies = copy.deepcopy(models)
    for model in copies:
        model.ops = PythonOps
    return copies


def sequences(*shapes):
    return [torch.randn(batch, length, 4) for batch, length in shapes]
