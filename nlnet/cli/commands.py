"""One function a command. Each picks the backend, and only then imports what needs Keras."""

import dataclasses
import json
import shlex
from argparse import Namespace

from nlnet import config as configs
from nlnet.errors import UserError
from nlnet.runs import Run
from nlnet.runtime import frameworks, onednn
from nlnet.support.extras import is_installed

_MOST_CLASSES_LISTED = 50


def train(arguments: Namespace) -> None:
    config = configs.load(arguments.config, arguments.overrides)
    onednn.choose_for_run(config, training=True)
    frameworks.start(config.runtime.backend)
    from nlnet.training.trainer import train

    train(config, arguments.workdir)


def eval(arguments: Namespace) -> None:
    run = Run.open(arguments.workdir)
    config = _for_this_machine(run.config, arguments.overrides)
    chosen = [] if arguments.follow else [run.checkpoints.read(arguments.checkpoint)]
    onednn.choose_for_run(config, training=False, batch_size=arguments.batch_size)
    frameworks.start(config.runtime.backend)
    from nlnet.training.scoring import evaluate, follow

    checkpoints = follow(run, arguments.patience) if arguments.follow else iter(chosen)
    options = (arguments.split, arguments.data, arguments.batch_size)
    for scores in evaluate(run, config, checkpoints, *options):
        _print_classes(scores)
        print(json.dumps(scores), flush=True)


def export(arguments: Namespace) -> None:
    Run.open(arguments.workdir)
    frameworks.start("tensorflow")
    from nlnet.serving.export import export

    export(arguments.workdir, arguments.out, arguments.checkpoint, arguments.format)


def predict(arguments: Namespace) -> None:
    from nlnet.serving.inputs import default_batch_size

    run = Run.open(arguments.workdir)
    onednn.choose(arguments.batch_size or default_batch_size(run.config))
    frameworks.start("tensorflow")
    from nlnet.serving.predict import predict

    options = (arguments.checkpoint, arguments.batch_size)
    predict(arguments.workdir, arguments.input, arguments.out, *options)


def summary(arguments: Namespace) -> None:
    config = configs.load(arguments.config, arguments.overrides)
    frameworks.start(config.runtime.backend)
    from nlnet.cli.summary import describe

    print(describe(config, arguments.classes))


def check(arguments: Namespace) -> None:
    config = configs.load(arguments.config, arguments.overrides)
    frameworks.start(config.runtime.backend)
    from nlnet.checking import check_data

    check_data(config, arguments.out)


def sweep(arguments: Namespace) -> None:
    from nlnet.studies.shipped import find_study
    from nlnet.studies.study import plan
    from nlnet.studies.sweep import run_sweep

    study = find_study(arguments.study)
    base, seeds = arguments.config or study.base, arguments.seeds or study.seeds
    study = dataclasses.replace(study, base=base, seeds=seeds)
    trials = plan(study, arguments.workdir, arguments.overrides)
    if arguments.print:
        print("\n".join(shlex.join(trial.command) for trial in trials))
        return
    run_sweep(trials, arguments.jobs)
    report = ["nlnet", "report", arguments.workdir, f"--out={arguments.workdir.rstrip('/')}/report"]
    print(f"All runs are finished. Compare them with: {shlex.join(report)}")


def report(arguments: Namespace) -> None:
    from nlnet.studies.report import PAGE, write_report

    print(write_report(arguments.runs, arguments.out))
    print(f"The whole report: {arguments.out.rstrip('/')}/{PAGE}")


def _for_this_machine(config: configs.Config, overrides: dict[str, str]) -> configs.Config:
    """The run's config on the devices found here, in float32 as it is exported."""
    if others := [name for name in overrides if not name.startswith("runtime.")]:
        raise UserError(
            f"Only runtime fields can change, not {others[0]}. For other data, use --data."
        )
    runtime = configs.flatten({"runtime": configs.defaults(config.task).runtime})
    runtime["runtime.precision"] = "float32"
    usable = [name for name in (config.runtime.backend, "tensorflow") if is_installed(name)]
    runtime["runtime.backend"] = usable[0] if usable else "jax"
    return configs.override(config, runtime | overrides)


def _print_classes(scores: dict[str, object]) -> None:
    for title, by_class in scores.items():
        if isinstance(by_class, dict) and len(by_class) <= _MOST_CLASSES_LISTED:
            width = max(map(len, [*by_class, "class"]))
            print(f"{'class':<{width}}  {title}")
            for name, value in by_class.items():
                print(f"{name:<{width}}  {'-' if value is None else format(value, '.4f')}")
