"""Fitting the models that a run builds by name to its data: their heads, and their input sizes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from distill.batch import INPUT, LABELS, Batch, main_output
from distill.cli.preprocessing import is_image, is_text
from distill.cli.schema import AUTO, Config
from distill.data import Images, Splits
from distill.data.classes import class_names, follow_teacher, has_named_classes
from distill.data.labels import listed
from distill.data.model_inputs import image_settings
from distill.data.preprocess import Preprocess
from distill.data.samples import scaled
from distill.errors import ConfigError, DataError
from distill.graph import frozen, preserved_random_state
from distill.models import BiLSTM, named
from distill.models.weights import read_weights
from distill.routing import route
from distill.tasks import as_task
from distill.tasks.outputs import feature_axis

HUGGING_FACE, BILSTM = "distill.models.huggingface", "distill.models.BiLSTM"
# For each `_target_` that can be fitted, its arguments for the head's width and the image's size.
_WIDTH_KEYS = {
    "distill.models.timm": "num_classes",
    "distill.models.torchvision": "num_classes",
    HUGGING_FACE: "num_labels",
    BILSTM: "classes",
}
_SIZE_KEYS = {
    "distill.models.timm": "img_size",
    "distill.models.torchvision": "image_size",
    HUGGING_FACE: "image_size",
}


class HeadSize(NamedTuple):
    """The outputs of a classifier: how many, and their names if they have any."""

    width: int | None
    names: list[str] | None = None


def resolve_head_kinds(config: Config, data: Splits, sample: Batch) -> None:
    """Replace a Hugging Face model's `head: auto` by what the data, or else its config, says."""
    labels, raw, teacher_head = sample.get(LABELS), sample.get(INPUT), None
    ids = sample.get("input_ids")
    for section in (config.teacher, config.student):
        if section.get("_target_") != HUGGING_FACE:
            continue
        # A run that is opened again has its heads written out, or had the function's default.
        if section.get("head", None if config.resume else AUTO) == AUTO:
            try:
                saved = named.saved_head(str(section.get("name")))
            except (OSError, ValueError):  # building it says why
                saved = None
            if is_image(raw) or "pixel_values" in sample:
                section["head"] = "image_classification"
            elif as_task(data.task).label_kind == "inputs":
                section["head"] = "language_model"
            elif labels is None:
                section["head"] = teacher_head or saved or "text_classification"
            elif isinstance(ids, Tensor) and getattr(labels, "shape", None) == ids.shape:
                is_language_model = (teacher_head or saved) == "language_model"
                section["head"] = "language_model" if is_language_model else "token_classification"
            else:
                section["head"] = "text_classification"
        if section.get("head") != "features":
            teacher_head = section.get("head")


def output_of(model: nn.Module, preprocess: Preprocess | None, sample: Batch) -> Tensor | None:
    """The model's main output for one sample; None if it fails, which a run reports in full."""
    try:
        batch = {key: [x] if is_text(x) else x[None] for key, x in sample.items() if key != LABELS}
        if INPUT in batch:
            batch[INPUT] = scaled(batch[INPUT])
        if preprocess is not None:
            made = preprocess(batch.pop(INPUT, None))
            batch |= made if isinstance(made, Mapping) else {INPUT: made}
        args, keywords = route(model, batch)
        with frozen(model), preserved_random_state():
            return main_output(model(*args, **keywords))
    except Exception:  # a model may raise anything
        return None


def misfit_size(
    section: dict[str, Any], model: nn.Module, preprocess: Preprocess | None, sample: Batch
) -> tuple[int, int] | None:
    """The size of the images that a model was built for, if it fails on those it will get."""
    if section.get("_target_") not in _SIZE_KEYS or not isinstance(preprocess, Images):
        return None
    built_for = (image_settings(model) or {}).get("size")
    if built_for is None or tuple(built_for) == preprocess.size:
        return None
    if output_of(model, preprocess, sample) is not None:
        return None
    return built_for[0], built_for[1]


def size_arguments(section: dict[str, Any], images: Images) -> dict[str, Any]:
    """The argument that builds a model of fixed size for these images, if it has one."""
    key = _SIZE_KEYS[section["_target_"]]
    # Only timm resamples pretrained position embeddings.
    if key in section or images.size is None or (section.get("pretrained") and key != "img_size"):
        return {}
    height, width = images.size
    return {key: height if height == width else [height, width]}


def size_error(built_for: Mapping[str, tuple[int, int]], reason: object = None) -> ConfigError:
    """The refusal of models, by role, that take images of one size only."""
    advice = " ".join(
        f"{role}.preprocess.size={height if height == width else f'[{height},{width}]'}"
        for role, (height, width) in built_for.items()
    )
    return ConfigError(
        f"The {' or the '.join(built_for)} takes images of one size, and cannot be built for the "
        f"size that it would get{f' ({reason})' if reason else ''}. Add {advice}."
    )


def _width(model: nn.Module) -> int | None:
    return model.head.out_features if isinstance(model, BiLSTM) else named.head_width(model)


def _is_sizable(section: dict[str, Any], model: nn.Module) -> bool:
    """Whether the model has a head whose width the user has left open."""
    keys = {*_WIDTH_KEYS.values(), "id2label"}
    is_open = all(section.get(key, AUTO) == AUTO for key in keys)
    return section.get("_target_") in _WIDTH_KEYS and is_open and _width(model) is not None


def _width_in_file(section: dict[str, Any], model: nn.Module) -> int | None:
    """The width of the head in the model's `weights`."""
    stored = read_weights(str(section["weights"]), section.get("weights_prefix") or "")
    width = _width(model)
    widths = {
        len(stored[key])
        for key, tensor in model.state_dict().items()
        if key in stored and tensor.shape[:1] == (width,) and stored[key].shape != tensor.shape
        if stored[key].ndim == tensor.ndim
    }
    return widths.pop() if len(widths) == 1 else width


def _head_arguments(section: dict[str, Any], model: nn.Module, head: HeadSize) -> dict[str, Any]:
    if section["_target_"] == HUGGING_FACE and head.names not in (None, named.class_names(model)):
        return {"classes": head.names}
    if head.width is None or (head.width == _width(model) and section["_target_"] != BILSTM):
        return {}
    return {_WIDTH_KEYS[section["_target_"]]: head.width}


def _data_head(data: Splits, sample: Batch) -> HeadSize:
    """The head that the labels need."""
    labels = sample.get(LABELS)
    if data.class_count is None and isinstance(labels, Tensor) and labels.ndim < 2:
        are_numbers = labels.is_floating_point() or as_task(data.task).label_kind == "numbers"
        return HeadSize(labels.numel() if are_numbers else None)
    return HeadSize(data.class_count, class_names(data) if has_named_classes(data) else None)


def _fits(width: int | None, needed: HeadSize) -> bool:
    """Whether a head can learn these labels. Whole numbers stand for themselves."""
    if width is None or needed.width is None or (width, needed.width) == (1, 2):
        return True
    return width == needed.width if needed.names else width >= needed.width


def _uses_teachers_output(config: Config) -> bool:
    terms = {name: x for name, x in config.losses.items() if isinstance(x, dict)}
    if AUTO in terms and "loss" not in terms[AUTO]:
        return True
    return any("output" in str(term.get("teacher")) for term in terms.values())


def _in_teachers_order(data: Splits, teacher: nn.Module) -> Splits:
    """The data with the teacher's classes, if its own are all among them."""
    names = named.class_names(teacher)
    try:
        return data if names is None else follow_teacher(data, names)
    except DataError:  # only some are, and what that means depends on the widths
        return data


def _fit_teacher(
    config: Config, teacher: nn.Module, data: Splits, sample: Batch
) -> tuple[dict[str, Any], HeadSize, Splits]:
    """The arguments that size the teacher's head, that head, and the data in its order."""
    section, followed = config.teacher, _in_teachers_order(data, teacher)
    head = built = HeadSize(_width(teacher), named.class_names(teacher))
    if not _is_sizable(section, teacher):
        return {}, head, followed
    if section.get("weights") is not None:
        if (width := _width_in_file(section, teacher)) != head.width:
            head = HeadSize(width)
    elif section.get("pretrain") is not None or not section.get("pretrained"):
        needed = _data_head(followed if followed.class_count == data.class_count else data, sample)
        is_binary = (head.width, needed.width) == (1, 2)
        if needed.width and not is_binary and (needed.names or needed.width != head.width):
            head = needed
    if head == built:
        return {}, head, followed
    return _head_arguments(section, teacher, head), head, data


def _refuse_teachers_head(section: dict[str, Any], head: HeadSize, needed: HeadSize) -> ConfigError:
    advice = [] if section.get("weights") is None else ["teacher.weights=null"]
    if (key := _WIDTH_KEYS[section["_target_"]]) in section:
        advice.append(f"teacher.{key}={needed.width}")
    if section.get("allow_untrained"):
        advice.append("teacher.allow_untrained=false")
    names = f" ({listed(needed.names)})" if needed.names else ""
    return ConfigError(
        f"The teacher has {head.width:,} outputs, but the data has {needed.width:,} classes{names}"
        ", so its answers are to another question. To give it a head for these classes and train "
        f"it first, add {' '.join([*advice, 'teacher.pretrain.epochs=3'])}."
    )


def head_arguments(
    config: Config,
    models: dict[str, nn.Module],
    data: Splits,
    sample: Batch,
    preprocess: dict[str, Preprocess | None],
) -> dict[str, dict[str, Any]]:
    """By role, the arguments that size each head which is trained here or loaded from a file.

    A teacher whose fixed head does not fit the data's classes is refused.
    """
    teacher, student = models["teacher"], models.get("student")
    teacher_arguments, head, data = _fit_teacher(config, teacher, data, sample)
    arguments, needed = {"teacher": teacher_arguments, "student": {}}, _data_head(data, sample)
    is_by_name = config.teacher.get("_target_") in _WIDTH_KEYS
    learns_from_output = _uses_teachers_output(config)
    is_refusable = is_by_name and learns_from_output and config.command == "train"
    if is_refusable and not _fits(head.width, needed):
        raise _refuse_teachers_head(config.teacher, head, needed)
    if student is None or not _is_sizable(config.student, student):
        return arguments
    if head.width is None and not is_by_name:
        output = output_of(teacher, preprocess["teacher"], sample)
        if output is not None and (learns_from_output or needed.width is None):
            head = HeadSize(output.shape[feature_axis(output)] if output.ndim > 1 else 1)
    has_same_classes = needed.names and head.width == needed.width
    if head.width is None or has_same_classes or not _fits(head.width, needed):
        head = needed
    if config.student.get("weights") is not None:
        width = _width_in_file(config.student, student)
        head = head if width == head.width else HeadSize(width)
    return arguments | {"student": _head_arguments(config.student, student, head)}
