"""Callbacks: code that the trainer runs at fixed points of a training."""

from distill.callbacks.base import Callback, TrainState
from distill.callbacks.early_stopping import EarlyStopping
from distill.callbacks.ema import EMA
from distill.callbacks.feature_maps import FeatureMaps
from distill.callbacks.on_policy import OnPolicy

__all__ = ["EMA", "Callback", "EarlyStopping", "FeatureMaps", "OnPolicy", "TrainState"]
