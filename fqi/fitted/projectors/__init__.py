"""Projectors minimise Σ w (Q_θ - Y)². Parameters and optimiser state carry over between calls."""

from fqi.fitted.projectors.base import Projector
from fqi.fitted.projectors.choice import choose_backend, make_projector

__all__ = ["Projector", "choose_backend", "make_projector"]
