"""Join a teacher and a student into one program."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments, CallArgs, as_arguments
from distill.errors import DistillError, InputError, NameClash
from distill.graph import Model, Speedups, Teacher, preserved_random_state
from distill.merged.input_router import InputRouter
from distill.merged.inputs import (
    Inputs,
    Source,
    TeacherInputs,
    name_inputs,
    student_arguments,
    teacher_only_inputs,
)
from distill.merged.members import MergedModel, MergedModels
from distill.merged.module import Merged
from distill.pruning.origins import origins_for
from distill.pruning.plan import Plan
from distill.routing import Signature
from distill.tasks import BaseTask


def merge(
    teacher: nn.Module | Mapping[str, nn.Module],
    student: nn.Module,
    example_inputs: Any,
    *,
    data_name_map: Mapping[str, Any] | None = None,
    name_prefix: str | Mapping[str, str] = "teacher_",
    debug: bool = False,
    check_finite: bool = False,
    plan: Plan | None = None,
    optimize: bool | str | Sequence[str] = True,
    compile: bool | Literal["auto"] = False,
) -> Merged:
    """Record both models on the example, and return one module that runs them together.

    Args:
        teacher: A module, or a dict of name to module for several teachers.
        student: The module to train. It is used as it is, not copied.
        example_inputs: A tensor, or a tuple or dict of the student's arguments.
        data_name_map: Teacher argument -> an input's name, or a function of the inputs. With
            several teachers, a teacher's name may lead to a map of its own.
        name_prefix: What the teacher's variables start with. One of several teachers gets its
            name after it (`teacher_big_`), or a prefix of its own from a dict.
        debug: Log each module and op, with its tensors' shapes and types, as it is recorded.
        check_finite: When a loss is NaN or infinite, raise with the first variable that was.
        plan: If the student was pruned from the teacher, its plan. Each layer is then matched with
            its origin, and compared with the channels that it kept.
        optimize: Whether to take the speed-ups that change only the last digits; or which of
            "store", "loops", "heads", "fold", "products" and "share". "all" adds "overlap" and
            "graphs".
        compile: Run both models' blocks through `torch.compile`. With "auto", they run as they are
            if that fails.
    """
    speedups = Speedups.of(optimize, compile)
    teachers = dict(teacher) if isinstance(teacher, Mapping) else {"": teacher}
    for role, module in (("student", student), *(("teacher", x) for x in teachers.values())):
        if not isinstance(module, nn.Module):
            raise InputError(f"The {role} must be an nn.Module, not a {type(module).__name__}.")
    if not teachers or not all(isinstance(key, str) for key in teachers):
        raise InputError("A dict of teachers needs at least one, each under a string.")
    prefixes = _prefixes(list(teachers), name_prefix)
    roles = {key: f"the teacher '{key}'" if key else "the teacher" for key in teachers}
    sources = _sources(teachers, data_name_map)
    feeds = {
        key: TeacherInputs(roles[key], module, sources[key]) for key, module in teachers.items()
    }
    if debug:
        _show_log()

    signature = Signature.of(student)
    # The example is kept, to find names later that only the student's other mode has.
    args, keywords = trees.copy_tensors(as_arguments(example_inputs), _kept)
    inputs = name_inputs(signature, args, keywords, teacher_only_inputs(feeds.values()))
    arguments = student_arguments(signature, inputs)
    fed = {key: _fed(feed, inputs) for key, feed in feeds.items()}
    model = Model(student, "the student", arguments, debug, speedups)
    models: list[Model] = [
        Teacher(teachers[key], roles[key], fed[key], debug, speedups) for key in teachers
    ]
    paired = zip(teachers, models, origins_for(plan, models, model), strict=True)
    members = MergedModels(
        MergedModel(model),
        [MergedModel(x, prefixes[key], feeds[key], key, source) for key, x, source in paired],
    )
    members.check_names()
    return Merged(members, InputRouter(members, signature, set(inputs.values)), check_finite)


def without_teacher(
    model: nn.Module,
    example: CallArgs,
    task: BaseTask,
    target: str,
    mask: str | None,
    optimize: Any,
) -> Merged:
    """A program that trains one model on its labels, with the recipe's term for the task."""
    signature = Signature.of(model)
    args, keywords = trees.copy_tensors(as_arguments(example), _kept)
    inputs = name_inputs(signature, args, keywords, ())
    arguments = student_arguments(signature, inputs)
    recorded = Model(
        model, "the model", arguments, debug=False, speedups=Speedups.of(optimize, False)
    )
    members = MergedModels(MergedModel(recorded), [])
    merged = Merged(
        members, InputRouter(members, signature, set(inputs.values)), check_finite=False
    )
    merged.add_default_losses(target, mask, task=task)
    return merged


def _kept(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _fed(feed: TeacherInputs, inputs: Inputs) -> Arguments:
    with preserved_random_state():
        try:
            return feed(inputs)
        except DistillError:
            raise
        except Exception as error:
            raise InputError(
                f"A function in data_name_map fails on the example: {type(error).__name__}: {error}"
            ) from error


def _prefixes(keys: list[str], name_prefix: str | Mapping[str, str]) -> dict[str, str]:
    if isinstance(name_prefix, str):
        prefixes = {key: f"{name_prefix}{key}_" if key else name_prefix for key in keys}
    elif isinstance(name_prefix, Mapping) and set(name_prefix) == set(keys):
        prefixes = dict(name_prefix)
    else:
        raise InputError("name_prefix is a string, or a dict with a string for each teacher.")
    if len({"", *prefixes.values()}) <= len(prefixes):
        raise NameClash(
            "Two models would both have a variable 'output'. Give each teacher a name_prefix "
            "of its own that is not empty."
        )
    return prefixes


def _sources(
    teachers: Mapping[str, nn.Module], data_name_map: Mapping[str, Any] | None
) -> dict[str, dict[str, Source]]:
    """Each teacher's own map. A plain entry goes to the teachers that declare its argument."""
    if not isinstance(data_name_map, Mapping | None):
        raise InputError("data_name_map is a dict from a teacher's argument to its source.")
    sources: dict[str, dict[str, Source]] = {key: {} for key in teachers}
    for name, source in (data_name_map or {}).items():
        if name in teachers and isinstance(source, Mapping):
            sources[name] |= source
            continue
        declaring = [key for key, module in teachers.items() if name in Signature.of(module).names]
        for key in declaring or teachers:
            sources[key].setdefault(name, source)
    return sources


def _show_log() -> None:
    log = logging.getLogger("distill")
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
