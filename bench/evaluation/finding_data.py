"""Finding and reading the data on which a checkpoint is evaluated, and noticing if it was trained on that data."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bench.data.faults import quick_to_read, seen_in_training
from bench.data.headers import dataset_name
from bench.data.loading import load_dataset
from bench.data.settings import LabelSource
from bench.data.split import Dataset, Split
from bench.errors import UsageError
from bench.evaluation.figures.targets import Targets
from bench.evaluation.settings import EvalSettings
from bench.models.model_source import ModelSource
from bench.plugins.consent import consented_data, consented_data_dir
from bench.progress import Progress
from bench.records.run import RunConfig


def with_data_of_run(
    settings: EvalSettings, run: RunConfig | None, checkpoint: Path, progress: Progress
) -> EvalSettings:
    """Fill in the data that the model was trained on, for a user who has named none."""
    if not (run and run.data_source):
        raise UsageError("This model does not say what data it is for. Pass --data, such as --data cifar10.")
    if run.lacks_test_data and not (settings.labels or settings.test_split):
        raise UsageError(
            f"Training found no test split in {run.data_source}. Name the test data with --data, "
            "or its split with --test-split."
        )
    data = run.data_source
    if dataset_name(data) is None:
        data = str(consented_data(run, data, checkpoint, settings.trust_code))
        progress.note(f"Reading {data}, on which it was trained (--data overrides it).")
    if run.settings.get("labels") and not settings.labels:
        stored = LabelSource(run.settings["labels"])
        table = consented_data(run, stored.file, checkpoint, settings.trust_code)
        settings = replace(settings, labels=stored.with_file(table))
    first_label = run.settings.get("first_label") if settings.first_label is None else settings.first_label
    test_split = settings.test_split or run.settings.get("test_split")
    return replace(settings, data=data, first_label=first_label, test_split=test_split)


def read_dataset(source: ModelSource, settings: EvalSettings, checkpoint: Path, *, need_train: bool) -> Dataset:
    """Read `settings.data` with the image size, the channels and the class order that the model expects."""
    run = source.card.training if source.card else None
    folder = Path(settings.data_dir) if settings.data_dir else None
    if run and not folder:
        folder = consented_data_dir(run, checkpoint, settings.trust_code)
    read = partial(
        load_dataset,
        str(settings.data),
        data_dir=folder,
        image_format=source.image_format,
        class_order=settings.class_order,
        class_names=run.class_names if run else source.class_names,
        channels=source.card.shape[0] if source.card else None,
        trained_table=run.table if run else None,
        need_train=need_train,
        **settings.reading(),
    )
    dataset = read()
    # Only the classes' names tell whether --target means a class or a column of the table.
    if settings.labels and (
        column := Targets.from_settings(settings).column(dataset.label_names() or source.class_names)
    ):
        return read(target_column=column)
    return dataset


def check_seen_in_training(run: RunConfig, data: str, dataset: Dataset, examples: Split) -> dict[str, str]:
    """Flag test data that holds the run's training examples. `examples` are the ones that are evaluated."""
    assert dataset.test is not None
    is_published_split = dataset_name(data) == run.data_source and not run.settings.get("extra_data")
    if is_published_split and not run.earlier_data_seen:
        return {}
    if run.data_seen or run.earlier_data_seen:
        test = dataset.test if quick_to_read(dataset.test) else examples
        seen = seen_in_training(run.data_seen or {}, test, earlier=run.earlier_data_seen)
        if seen and dataset.tests_all_rows_unasked:
            raise UsageError(f"{seen} To test on every row of {data} all the same, pass --test-split all.")
        return {"seen_in_training": seen} if seen else {}
    # Without that sample there is only the hash of the training data as a whole.
    if dataset.train and quick_to_read(dataset.train) and Path(data).name == Path(run.data_source).name:
        trained = dataset.train.select(torch.arange(len(dataset.train))[: run.settings["train_size"]])
        if trained.digest() != run.data_sha256.partition("+")[0]:
            return {
                "seen_in_training": f"The training part of {dataset.name} has changed since this model was trained, "
                "so the test part may hold its training examples."
            }
    return {}
