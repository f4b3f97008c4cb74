"""Every loss with its definition, as float64 loops over samples that hold no padding.

A sample is `[positions, features]`. A definition takes the loss, for its weights, and the two
sides as lists of samples.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from distill import losses


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def softmax(row, temperature=1.0):
    return (row / temperature).exp() / (row / temperature).exp().sum()


def kl(p, q):
    return (p * (p / q).log()).sum()


def unit(vector):
    return vector / vector.square().sum().sqrt()


def rowwise(value):
    return lambda _, s, t: mean(map(value, torch.cat(s), torch.cat(t)))


def samplewise(value):
    return lambda loss, s, t: mean(value(loss, a, b) for a, b in zip(s, t, strict=True))


def standard(z):
    return (z - z.mean()) / (1e-7 + z.std())


def yes_or_no(s, t):
    both = lambda z: torch.stack([(z / 2).sigmoid(), 1 - (z / 2).sigmoid()])  # noqa: E731
    return 4 * kl(both(t), both(s))


def dkd(s, t):
    p, q, target = softmax(t, 4), softmax(s, 4), int(t.argmin())
    pair = lambda x: torch.stack([x[target], 1 - x[target]])  # noqa: E731
    rest = lambda x: torch.cat([x[:target], x[target + 1 :]]) / (1 - x[target])  # noqa: E731
    return 16 * (kl(pair(p), pair(q)) + 8 * kl(rest(p), rest(q)))


def jsd(s, t):
    p, q = softmax(t, 2), softmax(s, 2)
    return 4 * (0.3 * kl(p, 0.3 * p + 0.7 * q) + 0.7 * kl(q, 0.3 * p + 0.7 * q))


def dist(_, s, t):
    q, p = (torch.stack([softmax(row, 2) for row in torch.cat(side)]) for side in (s, t))
    pearson = lambda a, b: unit(a - a.mean()) @ unit(b - b.mean())  # noqa: E731
    return 4 * (2 * (1 - mean(map(pearson, q, p))) + 3 * (1 - mean(map(pearson, q.T, p.T))))


def pkd(_, s, t):
    s, t = ((x - x.mean(0)) / (x.std(0) + 1e-6) for x in map(torch.cat, (s, t)))
    return (s - t).square().mean() / 2


def at(_, s, t):
    energy = lambda side: torch.cat([unit(x.square().mean(1)) for x in side])  # noqa: E731
    return (energy(s) - energy(t)).square().mean()


def nst(_, s, t):
    kernel = lambda a, b: mean((unit(x) @ unit(y)) ** 2 for x in a.T for y in b.T)  # noqa: E731
    return kernel(s, s) + kernel(t, t) - 2 * kernel(s, t)


def cwd(_, s, t):
    return 16 * mean(kl(softmax(b, 4), softmax(a, 4)) for a, b in zip(s.T, t.T, strict=True))


def rows(side):
    """Shorter samples are zero where the longer ones go on."""
    return torch.nn.utils.rnn.pad_sequence(side, batch_first=True).flatten(1)


def huber(gap):
    return gap**2 / 2 if abs(gap) < 1 else abs(gap) - 0.5


def rkd(_, s, t):
    count = len(s)

    def relations(x):
        pairs = list(itertools.permutations(range(count), 2))
        distances = torch.stack([(x[i] - x[j]).norm() for i, j in pairs])
        cosines = [
            unit(x[j] - x[i]) @ unit(x[k] - x[i]) for i, j in pairs for k in range(count) if k != i
        ]
        return distances / distances.mean(), torch.stack(cosines)

    gaps = [a - b for a, b in zip(relations(rows(s)), relations(rows(t)), strict=True)]
    return 25 * sum(map(huber, gaps[0])) / count**2 + 50 * sum(map(huber, gaps[1])) / count**3


def pkt(_, s, t):
    def affinities(x):
        table = torch.stack([torch.stack([(1 + unit(a) @ unit(b)) / 2 for b in x]) for a in x])
        return table / table.sum(1, keepdim=True)

    q, p = affinities(rows(s)), affinities(rows(t))
    return (p * ((p + 1e-7) / (q + 1e-7)).log()).mean()


def sp(_, s, t):
    s, t = (torch.stack([unit(x @ row) for row in x]) for x in (rows(s), rows(t)))
    return (s - t).square().sum() / len(s) ** 2


def mgd(loss, s, t):
    return (loss.second(loss.first(s.T).relu()) - t.T).square().sum()


def ofd(_, s, t):
    s, teacher = torch.cat(s), torch.cat(t)
    total = s.sum() * 0
    for ours, theirs in zip(s.T, teacher.T, strict=True):
        margin = theirs[theirs < 0].mean() if (theirs < 0).any() else 0
        for a, b in zip(ours, theirs.clamp(min=margin), strict=True):
            total = total + (0 if a <= b <= 0 else (a - b) ** 2)
    return total / len(t)


def vid(loss, s, t):
    variance = loss.raw_variances.exp().log1p() + 1e-5
    return mean(
        (((a - b) ** 2 / variance + variance.log()) / 2).mean()
        for a, b in zip(torch.cat(s), torch.cat(t), strict=True)
    )


def later(x):
    """A second variable, for the losses that take several."""
    return x.flip(-1)[..., :4] * 0.5


def fsp(_, s, t):
    flow = lambda x: sum(map(torch.outer, x, later(x))) / len(x)  # noqa: E731
    return (flow(s) - flow(t)).square().mean()


def minilm(_, s, t):
    def relations(x):
        return [
            [softmax(head @ row, math.sqrt(head.shape[1])) for row in head]
            for head in x.chunk(2, 1)
        ]

    def summed(a, b):
        heads = zip(relations(b), relations(a), strict=True)
        return mean(sum(map(kl, p, q)) for p, q in heads)

    pairs = list(zip(s, t, strict=True))
    return sum(summed(a, b) + summed(later(a), later(b)) for a, b in pairs) / sum(map(len, s))


def review(loss, s, t):
    def normed(part, samples):
        made = [part.convolution(x) for x in samples]
        variance, middle = torch.var_mean(torch.cat(made, 1), 1, correction=0, keepdim=True)
        scale, shift = part.norm.weight[:, None], part.norm.bias[:, None]
        return [(x - middle) / (variance + 1e-5).sqrt() * scale + shift for x in made]

    def pyramid(a, b):
        sizes = [a.shape[1], *(size for size in (4, 2, 1) if size < a.shape[1])]
        pooled = (functional.adaptive_avg_pool1d(a - b, size).square().mean() for size in sizes)
        return sum(x / 2**i for i, x in enumerate(pooled)) / sum(0.5**i for i in range(len(sizes)))

    shallow, deep = loss.fusions
    deeper = normed(deep.entry, [later(x).T for x in s])
    own = normed(shallow.entry, [x.T for x in s])
    gates = [shallow.gate(torch.cat(pair)).sigmoid() for pair in zip(own, deeper, strict=True)]
    fused = [a * gate[0] + b * gate[1] for a, b, gate in zip(own, deeper, gates, strict=True)]
    first = map(pyramid, normed(shallow.exit, fused), [x.T for x in t])
    return mean(first) + mean(map(pyramid, normed(deep.exit, deeper), [later(x).T for x in t]))


def crd(loss, s, t):
    """In eval mode before any training, each batch estimates the partition functions anew."""
    drawn = torch.randint(loss.samples, (loss.negatives,), device=s[0].device)
    total = 0
    for head, side, bank in zip(loss.heads, (s, t), loss.banks.flip(0), strict=True):
        anchors = [unit(head(x.mean(0))) for x in side]
        scores = torch.stack(
            [(bank[[i, *drawn.tolist()]] @ x / 0.07).exp() for i, x in enumerate(anchors)]
        )
        chances = scores / (scores.mean().detach() * loss.samples)
        noise = loss.negatives / loss.samples
        total = total - (chances[:, 0] / (chances[:, 0] + noise)).log().sum()
        total = total - (noise / (chances[:, 1:] + noise)).log().sum()
    return total / len(s)


def attention(x):
    """Two heads of scores from a sequence. Softmax is left out, so that padding moves nothing."""
    heads = x.unflatten(-1, (2, -1)).transpose(-2, -3).sigmoid()
    return heads @ heads.mT


def attention_mse(_, s, t):
    gaps = [
        (attention(a) - attention(b)).square().mean(0).flatten() for a, b in zip(s, t, strict=True)
    ]
    return torch.cat(gaps).mean()


def attention_kl(_, s, t):
    def queries(side):
        return [
            row / row.sum(1, keepdim=True) for x in side for row in attention(x).transpose(0, 1)
        ]

    return mean(kl(p, q) / 2 for p, q in zip(queries(t), queries(s), strict=True))


def smoothed(s, t):
    logs = softmax(s).log()
    return -0.8 * logs[t.argmax()] - 0.2 * logs.mean()


def binary(s, t):
    return -(t.sigmoid() * s.sigmoid().log() + (1 - t.sigmoid()) * (1 - s.sigmoid()).log()).mean()


def same(x):
    return x


def pair(x):
    return [x, later(x)]


@dataclass
class Case:
    make: Callable
    definition: Callable
    # How `[batch, positions, features]` becomes each argument, and the target beside them.
    student: Callable = same
    teacher: Callable | None = None
    target: Callable | None = None
    # Whether samples are independent, so that a batch can be split.
    splits: bool = True

    def arguments(self, student, teacher):
        more = {} if self.target is None else {"target": self.target(teacher)}
        return (self.student(student), (self.teacher or self.student)(teacher)), more


CASES = {
    "KD": Case(lambda: losses.KD(3), rowwise(lambda s, t: 9 * kl(softmax(t, 3), softmax(s, 3)))),
    "KD reverse": Case(
        lambda: losses.KD(1, reverse=True), rowwise(lambda s, t: kl(softmax(s), softmax(t)))
    ),
    "KD sigmoid": Case(lambda: losses.KD(2, sigmoid=True), rowwise(yes_or_no)),
    "KD standardised": Case(
        lambda: losses.KD(2, standardize=True),
        rowwise(lambda s, t: 4 * kl(softmax(standard(t), 2), softmax(standard(s), 2))),
    ),
    "SoftLabel": Case(
        lambda: losses.SoftLabel(2, 3), rowwise(lambda s, t: -softmax(t, 2) @ softmax(s, 3).log())
    ),
    "DKD": Case(losses.DKD, rowwise(dkd), target=lambda t: t.argmin(-1)),
    "DIST": Case(lambda: losses.DIST(2, 3, 2), dist, splits=False),
    "JSD": Case(lambda: losses.JSD(0.3, 2), rowwise(jsd)),
    "JSD forward": Case(lambda: losses.JSD(0), rowwise(lambda s, t: kl(softmax(t), softmax(s)))),
    "JSD reverse": Case(lambda: losses.JSD(1), rowwise(lambda s, t: kl(softmax(s), softmax(t)))),
    "MSE": Case(losses.MSE, rowwise(lambda s, t: (s - t).square().mean())),
    "L1": Case(losses.L1, rowwise(lambda s, t: (s - t).abs().mean())),
    "SmoothL1": Case(losses.SmoothL1, rowwise(lambda s, t: mean(map(huber, s - t)))),
    "Cosine": Case(losses.Cosine, rowwise(lambda s, t: 1 - unit(s) @ unit(t))),
    "PKD": Case(losses.PKD, pkd, splits=False),
    "AT": Case(losses.AT, at),
    "NST": Case(losses.NST, samplewise(nst)),
    "CWD": Case(lambda: losses.CWD(4), samplewise(cwd)),
    "RKD": Case(losses.RKD, rkd, splits=False),
    "PKT": Case(losses.PKT, pkt, splits=False),
    "SP": Case(losses.SP, sp, splits=False),
    "MGD": Case(lambda: losses.MGD(hidden=0), samplewise(mgd)),
    "OFD": Case(losses.OFD, ofd, splits=False),
    "VID": Case(losses.VID, vid),
    "CRD": Case(
        lambda: losses.CRD(20, negatives=7, width=5).eval(),
        crd,
        target=lambda t: torch.arange(len(t), device=t.device),
        splits=False,
    ),
    "FSP": Case(losses.FSP, samplewise(fsp), pair),
    "ReviewKD": Case(losses.ReviewKD, review, pair, splits=False),
    "MiniLM": Case(lambda: losses.MiniLM(2), minilm, pair),
    "AttentionMap": Case(losses.AttentionMap, attention_mse, attention),
    "AttentionMap kl": Case(lambda: losses.AttentionMap("kl"), attention_kl, attention),
    "CrossEntropy": Case(
        lambda: losses.CrossEntropy(0.2), rowwise(smoothed), same, lambda t: t.argmax(-1)
    ),
    "CrossEntropy soft": Case(
        losses.CrossEntropy,
        rowwise(lambda s, t: -softmax(t) @ softmax(s).log()),
        same,
        lambda t: t.softmax(-1),
    ),
    "BinaryCrossEntropy": Case(losses.BinaryCrossEntropy, rowwise(binary), same, torch.sigmoid),
    "Task": Case(
        losses.Task,
        rowwise(lambda s, t: -softmax(s)[t.argmax()].log()),
        same,
        lambda t: t.argmax(-1),
    ),
}
