"""`report.html`: one file that needs no network and runs no script."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

Points = Sequence[Sequence[float]]
_GREY = "#6b7280"
_COLOURS = {"student": "#2563eb", "baseline": "#d97706"}
_SHARES = ("accuracy", "f1", "miou", "agreement")
_TITLES = {"flops": "FLOPs", "latency_ms": "latency, ms", "miou": "mIoU", "f1": "F1"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #e5e7eb; text-align: right }
th:first-child, td:first-child { text-align: left }
figure { display: inline-block; margin: .5rem 1rem .5rem 0; width: 19rem }
figcaption { overflow-wrap: anywhere }
polyline { stroke-width: 2; stroke-linecap: round }
figure svg text { font-size: 11px; fill: #4b5563 }
pre { background: #f3f4f6; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""


def shown(name: str, value: float) -> str:
    """A score as people read it."""
    stem = name.removeprefix("validation_")
    if stem in _SHARES or stem.startswith("agreement_"):
        return f"{value:.2%}"
    return f"{value:,.0f}" if name in ("parameters", "flops") else f"{value:.4g}"


def _table(metrics: Mapping[str, Mapping[str, float]]) -> str:
    names = dict.fromkeys(name for scores in reversed(list(metrics.values())) for name in scores)
    names |= dict.fromkeys(metrics.get("student", ()))
    head = "".join(
        f'<th style="color:{_COLOURS.get(model, _GREY)}">{escape(model)}</th>' for model in metrics
    )
    rows = [f"<tr><th></th>{head}</tr>"]
    for name in sorted(names, key=lambda name: name.startswith("validation_")):
        stem = name.removeprefix("validation_")
        title = name.removesuffix(stem).replace("_", " ") + _TITLES.get(stem, stem)
        cells = (shown(name, x[name]) if name in x else "" for x in metrics.values())
        rows.append(f"<tr><td>{escape(title)}</td>{''.join(f'<td>{x}</td>' for x in cells)}</tr>")
    return f"<table>{''.join(rows)}</table>"


def _chart(title: str, name: str, lines: Mapping[str, Points]) -> str:
    finite = {model: [x for x in points if math.isfinite(x[1])] for model, points in lines.items()}
    every = [point for points in finite.values() for point in points]
    if not every:
        return ""
    last, low, high = max(x for x, _ in every), min(y for _, y in every), max(y for _, y in every)
    parts = [
        '<path d="M56 6V126H296" fill="none" stroke="#d1d5db"/>',
        f'<text x="52" y="14" text-anchor="end">{shown(name, high)}</text>',
        f'<text x="52" y="126" text-anchor="end">{shown(name, low)}</text>',
        '<text x="56" y="140">0</text>',
        f'<text x="296" y="140" text-anchor="end">step {last:,.0f}</text>',
    ]
    for model, points in finite.items():
        places = [
            (56 + 238 * x / (last or 1), 124 - 116 * (y - low) / (high - low or 1))
            for x, y in points
        ]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places * (2 if len(places) == 1 else 1))
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{_COLOURS.get(model, _GREY)}"/>'
        )
    picture = f'<svg viewBox="0 0 300 144" role="img">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"


def _charts(
    metrics: Mapping[str, Mapping[str, float]], curves: Mapping[str, Mapping[str, Points]]
) -> Iterable[str]:
    students = curves.get("student", {})
    for key in students:
        if key.startswith("validation/"):
            name = key.removeprefix("validation/")
            lines = {model: x[key] for model, x in curves.items() if key in x}
            if (level := next(iter(metrics.values())).get(f"validation_{name}")) is not None:
                lines["teacher"] = [[0, level], [students[key][-1][0], level]]
            yield _chart(f"validation {_TITLES.get(name, name)}", name, lines)
    for key in students:
        if key.startswith("terms/"):
            yield _chart(f"term {key.removeprefix('terms/')}", "", {"student": students[key]})


def _summary(metrics: Mapping[str, Mapping[str, float]]) -> str:
    """Against the first teacher."""
    teacher, student = next(iter(metrics.values())), metrics["student"]
    ratios = [("parameters", "parameters"), ("flops", "FLOPs"), ("latency_ms", "latency")]
    shares = [
        f"{student[key] / teacher[key]:.1%} of its {title}"
        for key, title in ratios
        if teacher.get(key)
    ]
    text = f"Against the teacher: {', '.join(shares)}." if shares else ""
    name = next(iter(student))
    if name in teacher and name in metrics.get("baseline", ()) and name != "parameters":
        scores = (shown(name, x[name]) for x in (student, metrics["baseline"], teacher))
        text += " The student's {} is {}, against {} alone and the teacher's {}.".format(
            name, *scores
        )
    return text


def render(
    metrics: Mapping[str, Mapping[str, float]],
    curves: Mapping[str, Mapping[str, Points]],
    losses: str,
    device: str,
    diagram: str,
) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Distillation report</title><style>{_STYLE}</style>
<h1>Distillation report</h1>
<p>{escape(_summary(metrics))}</p>
{_table(metrics)}
<p>Scores are on the test data if there is any, and else on the validation data. FLOPs and latency
are for one sample; latency is the median on {escape(device)}.</p>
<h2>Curves</h2>
{"".join(_charts(metrics, curves))}
<h2>The models and their losses</h2>
{diagram}
<pre>{escape(losses)}</pre>
</html>"""
