"""Whether a stored result's own attacks still behave as they did. Torch is imported only if it has any."""

from collections.abc import Iterable

from bench.plugins.naming import plugin_in
from bench.records.result import Result


def attacks_have_changed(result: Result, attacks: Iterable[str]) -> bool:
    """Call the plug-ins among `attacks` on the result's probe, and hold what they return against its samples."""
    if not result.behaviour:
        return False
    from bench.behaviour.plugins import sample_attack

    threat = result.threat.as_threat().unmasked()
    for plugin in filter(None, map(plugin_in, attacks)):
        # Attacks with one label are told apart by a number, as in "mine.py:attack #2".
        stored = [sample for key, sample in result.behaviour.items() if key.partition(" #")[0] == plugin.label]
        if stored:
            now = sample_attack(plugin, stored[0].probe.shape, stored[0].probe.classes, threat)
            if all(sample.contradicts(now) for sample in stored):
                return True
    return False
