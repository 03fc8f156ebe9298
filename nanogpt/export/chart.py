"""A line chart as SVG, for the page and the model card. It stretches to any width while its text keeps its size."""

import math
from collections.abc import Mapping
from html import escape

from nanogpt.store.metrics import Point

_COLOURS = ("#3b82f6", "#f97316", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899")
_LEFT, _RIGHT, _TOP, _BOTTOM = 9, 95, 10, 87  # the plot's edges, in per cent
_DOTTED_UP_TO = 40  # points


def line_chart(
    title: str, curves: Mapping[str, list[Point]], marks: Mapping[int, str] = {}, *, on_white: bool = False
) -> str:
    """`marks` are labels by step. It takes the colour of the text around it, unless it stands alone `on_white`."""
    points = [point for curve in curves.values() for point in curve] or [Point(1, 0)]
    steps = _ticks(0, max(4, *(point.step for point in points)))
    values = _ticks(min(point.value for point in points), max(point.value for point in points))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 2)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - values[0]) / (values[-1] - values[0]), 2)

    parts = ['<rect width="100%" height="100%" fill="white"/>'] if on_white else []
    parts.append(f'<text y="14" font-size="14" font-weight="600">{escape(title)}</text>')
    for value in values:
        parts.append(f'<line x1="{_LEFT}%" x2="{_RIGHT}%" y1="{y(value)}%" y2="{y(value)}%" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT}%" dx="-6" y="{y(value)}%" dy="4" text-anchor="end">{value:g}</text>')
    parts += [f'<text x="{x(step)}%" y="{_BOTTOM}%" dy="17" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    parts.append('<text x="52%" y="100%" dy="-5" text-anchor="middle">step</text>')
    for step, label in marks.items():
        span = f'x1="{x(step)}%" x2="{x(step)}%" y1="{_TOP}%" y2="{_BOTTOM}%"'
        parts.append(f'<line {span} stroke="currentColor" stroke-dasharray="3 4" opacity=".6"/>')
        parts.append(f'<text x="{x(step)}%" y="{_TOP}%" dx="-8" writing-mode="tb">{escape(label)}</text>')
    for index, (name, curve) in enumerate(curves.items()):
        colour, line = _COLOURS[index % len(_COLOURS)], " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        parts.append(
            f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{line}" fill="none" '
            f'stroke="{colour}" stroke-width="2" stroke-linejoin="round" vector-effect="non-scaling-stroke"/></svg>'
        )
        for step, value in curve if len(curve) <= _DOTTED_UP_TO else ():
            hint = f"<title>step {step:,}: {value:.3f}</title>"
            parts.append(f'<circle cx="{x(step)}%" cy="{y(value)}%" r="3" fill="{colour}">{hint}</circle>')
        place = f'x="{_RIGHT}%" y="{_TOP}%" dy="{17 * (index + 1)}" text-anchor="end"'
        parts.append(f'<text {place} fill="{colour}" font-weight="600">{escape(name)}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{720 if on_white else "100%"}" height="320" role="img" '
        f'aria-label="{escape(title)}" fill="currentColor" font-family="sans-serif" font-size="12">'
        f"{''.join(parts)}</svg>"
    )


def _ticks(low: float, high: float) -> list[float]:
    """At most seven round numbers that span both."""
    span = max(high - low, 0.05)
    power = 10 ** math.floor(math.log10(span / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)
    first = math.floor(low / gap)
    return [round(gap * index, 9) for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
