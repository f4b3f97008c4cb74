"""Losses: functions of tensors that know nothing of names or models."""

from distill.losses.base import Loss
from distill.losses.cross_entropy import CrossEntropy
from distill.losses.kd import KD
from distill.losses.mse import MSE

__all__ = ["KD", "MSE", "CrossEntropy", "Loss"]
