"""Settle a run's task and the order of its classes, from its data, its models and its record."""

from collections.abc import Callable, Mapping

from torch import nn

from distill.batch import LABELS, Batch, student_view, teacher_view
from distill.data.batches import Batches
from distill.data.classes import class_names, follow_teacher, has_named_classes, in_class_order
from distill.data.splits import Splits, as_first_released
from distill.errors import ConfigError, DataError
from distill.graph import frozen, preserved_random_state
from distill.models import named
from distill.tasks import TASKS, BaseTask, as_task, first_known
from distill.train.devices.hardware import Hardware
from distill.train.files.folder import RunFolder
from distill.train.objective import role_of


def class_count(task: BaseTask, model: nn.Module, batch: Batch) -> int | None:
    """How many classes the model tells apart, if the task has any."""
    with frozen(model), preserved_random_state():
        return task.class_count(model, batch)


def _as_in_the_run(data: Splits, folder: RunFolder) -> Splits | None:
    """The data as the run in this folder read it; None if there is no run yet."""
    if folder.predates_records():
        return as_first_released(data)
    record = folder.read_record()
    if record is None:
        return None
    if record.classes is None or class_names(data) is None:
        return data
    try:
        return in_class_order(data, record.classes)
    except DataError as error:
        raise DataError(
            f"The data's classes are not those of the run in {folder.path}. {error}"
        ) from None


def _in_teachers_order(
    data: Splits, teachers: Mapping[str, nn.Module], width: int | None
) -> Splits:
    """The data with its classes numbered as by the teachers whose heads are as wide as `width`."""
    orders = {tuple(names) for x in teachers.values() if (names := named.class_names(x))}
    orders = {names for names in orders if len(names) == width}
    followed = [follow_teacher(data, list(names)) for names in sorted(orders)]
    if len({str(class_names(splits)) for splits in followed}) > 1:
        raise ConfigError(
            f"The teachers number their classes in different orders: {sorted(orders)}. "
            "Use teachers with one order."
        )
    return followed[0] if followed else data


def _check_head(data: Splits, role: str, width: int | None) -> None:
    """A head that trains here has one output for each named class."""
    if width is not None and has_named_classes(data) and width != data.class_count:
        raise ConfigError(
            f"The {role} has {width} outputs, but the data has {data.class_count} classes. Build "
            f"it with {data.class_count}; or, if these are only some of its classes, list all "
            f"{width} in their order as the data's `classes`."
        )


def settle(
    data: Splits,
    batches_of: Callable[[Splits], Batches],
    folder: RunFolder,
    hardware: Hardware,
    student: nn.Module,
    teachers: Mapping[str, nn.Module],
    *,
    pretrains: bool,
) -> tuple[Batches, BaseTask]:
    """The batches with their classes in the run's order, and the task that the run takes."""
    batches, task = batches_of(data), as_task(data.task)
    example = hardware.moved(batches.examples()[0])
    ordered = _as_in_the_run(data, folder)
    if ordered is None:
        ordered, width = data, class_count(task, student, student_view(example))
        if pretrains:
            for name, teacher in teachers.items():
                view = teacher_view(example, name)
                _check_head(data, role_of(name), class_count(task, teacher, view))
        else:
            ordered = _in_teachers_order(data, teachers, width)
        _check_head(ordered, "student", width)
    if ordered is not data:
        batches = batches_of(ordered)
        example = hardware.moved(batches.examples()[0])
    record = folder.read_record()
    if record is not None and LABELS not in example and record.task in TASKS:
        # Data without labels cannot show what the run was trained for.
        task = first_known(task, record.task)
    with frozen(student), preserved_random_state():
        return batches, task.resolve(student, student_view(example))
