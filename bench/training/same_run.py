"""Whether a folder holds the run that is asked for. Torch is imported only if a user's code has to be called."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from bench.behaviour import reading
from bench.errors import UsageError
from bench.plugins.consent import CONSENT_SETTINGS
from bench.plugins.hashing import contents, plugins_in
from bench.records.behaviour import changed_behaviour, setting_of
from bench.records.identity import defining, differences, identity, run_identity
from bench.records.paths import portable, with_paths
from bench.records.run import Run, RunConfig
from bench.records.upgrade import former_defaults, todays_hashes, why_not_recognised
from bench.settings import flag, parse_settings, spelled
from bench.training.fields import RECIPE_SETTINGS
from bench.training.presets import preset_settings
from bench.training.settings import TrainSettings, layered, train_settings


def stored_settings(config: RunConfig) -> TrainSettings:
    """Complete a run's settings afresh, so that a setting which was added since takes its default.

    Anyone may have written them. So they give no consent, and the first parse refuses a `config` file to be read.
    """
    settings = {name: value for name, value in config.settings.items() if name not in CONSENT_SETTINGS}
    if settings.get("trainer"):  # To hand it one of these, its file would have to be imported.
        settings = {name: value for name, value in settings.items() if name not in RECIPE_SETTINGS}
    parse_settings(TrainSettings, settings)
    return replace(train_settings(settings), trust_code=False)


def resumed_settings(given: Mapping[str, Any], configs: Iterable[RunConfig]) -> TrainSettings:
    """Complete the given settings. Where a default has changed since these runs began, theirs is taken."""
    given = layered(given)
    preset = str(given.get("preset", ""))
    former = former_defaults(configs, train_settings(given).norm, preset)
    if former and preset:
        return train_settings(layered(preset_settings(preset, given) | former | given | {"preset": "none"}))
    return train_settings(former | given)


def storable(settings: TrainSettings, run: Run) -> dict[str, Any]:
    """Return the settings that define a run, without absolute paths."""
    stored: dict[str, Any] = with_paths(defining(settings), partial(portable, run=run.folder))
    return stored


def refuse_other_run(run: Run, stored: RunConfig, settings: TrainSettings, asked: RunConfig | None = None) -> None:
    """Raise unless the `stored` run is the one that `settings` ask for. Files count by content, so a project may move.

    Training passes the config that it would write as `asked`. Then the data is compared too, and a stored run with
    fewer epochs is accepted if it can be lengthened. A sweep, which has not read the data, passes none.
    """
    before = stored_settings(stored)
    lengthens = asked is not None and not before.trainer and before.epochs < settings.history_length
    there, here = defining(replace(before, epochs=settings.epochs) if lengthens else before), storable(settings, run)
    code_here = asked.code if asked else contents(settings)
    # A network that --init brought has a hash but no setting. The initial weights stand for it.
    code_there = {name: sha for name, sha in todays_hashes(stored, code_here, settings).items() if there.get(name)}
    code_here = {name: sha for name, sha in code_here.items() if here.get(name)}

    def refuse(reasons: list[str], advice: str = "Choose another --out.") -> None:
        if reasons:
            raise UsageError(f"{run.folder} holds another run: {'; '.join(reasons)}. {advice}")

    files = dict.fromkeys(code_there | code_here, "")  # Here only their names are compared, and their content below.
    changed = differences(run_identity(there, files, ""), run_identity(here, files, ""))
    refuse([f"{flag(name)} is {_shown(there.get(name))} there and {_shown(here.get(name))} here" for name in changed])
    if asked and asked.data_sha256 != stored.data_sha256:
        refuse([f"its training data ({before.data}) differs from the data given now"])
    if run.config_path.exists() and not run.has_begun:
        return  # Code that failed before its first epoch may be mended.

    edited = differences(identity({}, code_there), identity({}, code_here))
    reasons = [_edit_in_words(name, there[name]) for name in edited]
    plugins = [plugin for name in edited for plugin in plugins_in(getattr(settings, name))]
    if explanation := why_not_recognised(stored, plugins):
        refuse(reasons, f"{explanation} {_way_to_go_on(run, settings)}")
    refuse(reasons)
    if lengthens and (obstacle := _why_not_longer(run, settings, stored)):
        reason = f"--epochs is {before.epochs} there and {settings.epochs} here, and {obstacle}"
        refuse([reason], _way_to_go_on(run, settings))
    refuse(
        [_behaviour_in_words(name, there) for name in _behaving_otherwise(stored, settings, asked)],
        "Restore the file, variable or package that it reads, or choose another --out.",
    )


def _behaving_otherwise(stored: RunConfig, settings: TrainSettings, asked: RunConfig | None) -> list[str]:
    if not stored.behaviour:
        return []
    if settings.trainer:
        (trainer,) = settings.plugins("trainer")
        return changed_behaviour(stored.behaviour, reading.sample_again(trainer, stored.behaviour))
    if asked:
        return changed_behaviour(stored.behaviour, asked.behaviour)
    from bench.training.samples import sample_again

    return changed_behaviour(stored.behaviour, sample_again(settings, stored.behaviour))


def _edit_in_words(name: str, value: Any) -> str:
    if name == "init":
        return f"the weights of {_shown(value)} have changed since"
    if name == "mask":
        return f"the mask {_shown(value)} has changed since"
    return f"the code of {_shown(value)} has changed since"


def _behaviour_in_words(sample_name: str, settings: Mapping[str, Any]) -> str:
    if trainer := settings.get("trainer"):
        return f"{reading.what_was_read(sample_name)}, which {_shown(trainer)} reads, has changed since"
    return f"what {_shown(settings.get(setting_of(sample_name)) or 'the network')} returns has changed since"


def _why_not_longer(run: Run, settings: TrainSettings, stored: RunConfig) -> str | None:
    """A run is lengthened only if its epochs so far are those that the longer run would have made."""
    if stretched := settings.stretched():
        return f"its {stretched} is stretched over all epochs"
    if stored.takes_context:
        return "its own plug-ins were told the share of training done"
    if run.history() and not run.state_path.exists():
        return f"{run.state_path.name} is gone"
    return None


def _way_to_go_on(run: Run, settings: TrainSettings) -> str:
    done = len(run.history())
    if not 0 < done < settings.history_length:
        return "Choose another --out."
    further = replace(settings, epochs=settings.epochs - done, init=str(run.checkpoint("last")))
    out = run.folder.resolve().with_name(f"{run.folder.resolve().name}-more")
    return f"To go on from its weights: {further.command(out=str(out))}"


def _shown(value: Any) -> str:
    if value is None or value is False:
        return "not set"
    return "set" if value is True else spelled(value)
