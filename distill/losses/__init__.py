"""Losses: functions of tensors that know nothing of names or models."""

from distill.losses.attention import AttentionMap, MiniLM
from distill.losses.base import Loss, Tally
from distill.losses.crd import CRD
from distill.losses.cross_entropy import CrossEntropy
from distill.losses.dist import DIST
from distill.losses.dkd import DKD
from distill.losses.fsp import FSP
from distill.losses.logits import JSD, KD, SoftLabel
from distill.losses.mgd import MGD
from distill.losses.model_loss import ModelLoss
from distill.losses.ofd import OFD
from distill.losses.pkd import PKD
from distill.losses.pointwise import L1, MSE, Cosine, SmoothL1
from distill.losses.relational import PKT, SP
from distill.losses.review import ReviewKD
from distill.losses.rkd import RKD
from distill.losses.spatial import AT, CWD, NST
from distill.losses.task import BinaryCrossEntropy, Task
from distill.losses.vid import VID

__all__ = [
    "AT",
    "CRD",
    "CWD",
    "DIST",
    "DKD",
    "FSP",
    "JSD",
    "KD",
    "L1",
    "MGD",
    "MSE",
    "NST",
    "OFD",
    "PKD",
    "PKT",
    "RKD",
    "SP",
    "VID",
    "AttentionMap",
    "BinaryCrossEntropy",
    "Cosine",
    "CrossEntropy",
    "Loss",
    "MiniLM",
    "ModelLoss",
    "ReviewKD",
    "SmoothL1",
    "SoftLabel",
    "Tally",
    "Task",
]
