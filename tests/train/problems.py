"""Small training problems, importable by the processes that tests start."""

import random
from functools import partial

import torch
from torch import nn

from distill import Trainer, losses, schedules
from distill.data import Splits


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.mix, self.drop = nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.mix(x).tanh())


class Tagger(nn.Module):
    """A cell that loops over the steps, between blocks and a head."""

    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.cell = nn.GRUCell(4, width)
        self.blocks = nn.Sequential(Block(width, dropout), Block(width, dropout))
        self.head, self.unused = nn.Linear(width, 3), nn.Linear(2, 2)

    def forward(self, x):
        states = [None]
        for frame in x.unbind(1):
            states.append(self.cell(frame, states[-1]))
        return self.head(self.blocks(torch.stack(states[1:], 1)))


class Sequences:
    """Uneven sequences, with noise from the global generators each time that one is read."""

    def __init__(self, count, seed, noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.samples = [
            torch.randn(1 + index * 5 % 7, 4, generator=generator) for index in range(count)
        ]
        self.noise = noise

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x = self.samples[index]
        return x + self.noise * random.random() * torch.randn_like(x), x[:, :3].argmax(1)


def attach(merged, balance=False):
    merged.add_loss(losses.KD(schedules.Linear(4, 1)), "output", "output", mask="mask")
    merged.add_loss(losses.MSE(), "cell", "cell", mask="mask", name="state", balance=balance)
    merged.add_loss(losses.MSE(), "blocks.0.mix", "blocks.1.mix", mask="mask", name="inner")
    merged.add_loss(losses.CrossEntropy(), target="labels", name="task")


def trainer(folder, rough=False, **settings):
    """`rough` adds all that is random or has state: dropout, noise, balancing and an average."""
    torch.manual_seed(0)
    teacher, student = Tagger(8), Tagger(5, 0.2 * rough)
    data = Splits(Sequences(21, 0, 0.1 * rough), Sequences(7, 1), Sequences(9, 2))
    defaults = {
        "epochs": 3,
        "batch_size": 8,
        "progress": False,
        "device": "cpu",
        "losses": partial(attach, balance=rough),
    }
    defaults["optimizer"] = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
    defaults |= {"ema": 0.9} if rough else {}
    return Trainer(teacher, student, data, output_dir=folder, **defaults | settings)
