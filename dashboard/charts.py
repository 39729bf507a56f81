"""Plotly curves by step. They carry numbers and our own labels only, as Plotly reads HTML in its text."""

from typing import Any

import plotly.graph_objects as go

from rollscope.queries.overview import StepPoint

CURVES = {
    "reward": "Mean reward",
    "turns": "Turns per rollout",
    "output_tokens": "Generated tokens per rollout",
    "failed_call_share": "Failed tool calls",
    "compressions": "Compressions per rollout",
}
_SPLITS = ((False, "training", "#3b82f6", "solid"), (True, "validation", "#f59e0b", "dot"))


def step_curve(points: list[StepPoint], field: str) -> Any:
    figure = go.Figure()
    for validate, name, colour, dash in _SPLITS:
        if split := [point for point in points if point.validate == validate]:
            figure.add_scatter(
                x=[point.step for point in split],
                y=[getattr(point, field) for point in split],
                name=name,
                mode="lines+markers" if len(split) <= 60 else "lines",
                line={"color": colour, "dash": dash},
            )
    figure.update_layout(
        title={"text": CURVES[field], "font": {"size": 14}},
        height=250,
        margin={"l": 0, "r": 8, "t": 36, "b": 0},
        hovermode="x unified",
        showlegend=field == "reward",
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        xaxis={"title": "step", "dtick": 1 if points[-1].step - points[0].step <= 10 else None},
        yaxis={"rangemode": "tozero", "tickformat": ".0%" if field == "failed_call_share" else None},
        uirevision=field,  # Zoom survives a refresh.
    )
    return figure
