"""Tasks: what a model is trained to do, and so how it is fed, trained and scored."""

from distill.errors import InputError
from distill.tasks.auto import AutoTask
from distill.tasks.base import BaseTask, OutputPair, OutputTerm
from distill.tasks.classification import BinaryClassification, Classification, Segmentation
from distill.tasks.language import LanguageModeling, TextToText
from distill.tasks.metrics import Mean, Metric
from distill.tasks.model_loss import ModelLossTask
from distill.tasks.regression import Regression

__all__ = [
    "AutoTask",
    "BaseTask",
    "BinaryClassification",
    "Classification",
    "LanguageModeling",
    "Mean",
    "Metric",
    "ModelLossTask",
    "OutputPair",
    "OutputTerm",
    "Regression",
    "Segmentation",
    "TextToText",
    "as_task",
    "first_known",
]
TASKS = {
    task.name: task
    for task in (
        AutoTask,
        Classification,
        Segmentation,
        BinaryClassification,
        Regression,
        LanguageModeling,
        TextToText,
        ModelLossTask,
    )
}


def as_task(task: str | BaseTask) -> BaseTask:
    """The task with this name; or the task object itself."""
    if isinstance(task, BaseTask):
        return task
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"task is one of {', '.join(TASKS)}, or a task object; not {task!r}.")
    return TASKS[task]()


def first_known(task: str | BaseTask, otherwise: str | BaseTask) -> BaseTask:
    """`task`, unless that is `auto`."""
    chosen = as_task(task)
    return as_task(otherwise) if type(chosen) is AutoTask else chosen
