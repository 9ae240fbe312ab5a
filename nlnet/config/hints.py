"""Works out which field a wrong name was meant for."""

import difflib
from collections.abc import Collection

from nlnet.config.fields import ALL_FIELDS, FIELDS, Field
from nlnet.errors import UserError

# What other training tools call our fields.
_SYNONYMS = {
    "learning_rate": ("lr", "lr0", "base_lr", "base_learning_rate", "rate"),
    "weight_decay": ("wd",),
    "batch_size": ("bs",),
    "epochs": ("num_epochs", "n_epochs", "max_epochs"),
    "steps": ("num_steps", "max_steps", "total_steps", "num_train_steps"),
    "image_size": ("size", "imgsz", "img_size", "input_size", "resolution"),
    "path": ("data", "dir", "data_dir", "data_path", "root"),
    "name": ("model", "arch"),
    "weights": ("pretrained",),
    "optimizer": ("opt",),
    "schedule": ("sched", "scheduler", "lr_schedule"),
    "average_decay": ("ema", "ema_decay"),
    "clip_norm": ("clip_grad", "grad_clip"),
    "val_fraction": ("val_split", "validation_split"),
    "ignore_label": ("ignore_index",),
    "backend": ("engine",),
}
_OUR_NAME = {theirs: ours for ours, names in _SYNONYMS.items() for theirs in names}


def find_field(task: str, name: str) -> Field:
    """Returns the task's field of this dotted name, or raises an error with a hint."""
    if name in FIELDS[task]:
        return FIELDS[task][name]
    raise UserError(f"A {task} config has no field {name}. {hint(str(name), task)}")


def similar_fields(name: str, fields: Collection[str]) -> list[str]:
    """Returns the fields that `name` is probably meant for, and none if nothing is close.

    Only the part after the last dot is compared: a shared `train.` makes any two names look alike.
    """
    leaves = {field: field.rpartition(".")[2] for field in fields}
    leaf = name.rpartition(".")[2].lower().replace("-", "_")
    leaf = _OUR_NAME.get(leaf, leaf)
    for wanted in (
        [leaf] if leaf in leaves.values() else [],
        [known for known in leaves.values() if known.startswith(f"{leaf}_")],
        difflib.get_close_matches(leaf, leaves.values(), n=1, cutoff=0.8),
    ):
        if wanted:
            return [field for field, known in leaves.items() if known in wanted]
    return []


def hint(name: str, task: str | None = None, prefix: str = "") -> str:
    """Returns a sentence of advice on a name that is no field of the task, or of any."""
    if name == "task":
        return "To change the task, start from another config."
    similar = [name] if name in ALL_FIELDS else similar_fields(name, ALL_FIELDS)
    if usable := [field for field in similar if not task or field in FIELDS[task]]:
        return f"Did you mean {' or '.join(prefix + field for field in usable)}?"
    if similar:
        tasks = " and ".join(other for other, fields in FIELDS.items() if similar[0] in fields)
        return f"{similar[0]} is for {tasks} only."
    return "docs/config.md lists the fields."
