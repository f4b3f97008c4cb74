"""Make a student from its teacher, by removing channels, heads, units and layers."""

from distill.pruning.api import channel_groups, prune, recalibrate
from distill.pruning.groups import Group
from distill.pruning.listing import Groups, Pruned
from distill.pruning.plan import Plan
from distill.pruning.sensitivities import Sensitivity, sensitivity

__all__ = [
    "Group",
    "Groups",
    "Plan",
    "Pruned",
    "Sensitivity",
    "channel_groups",
    "prune",
    "recalibrate",
    "sensitivity",
]
