"""Telling apart results whose code has one hash, but behaved differently, as under another settings file."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from bench.records.behaviour import Sample, setting_of
from bench.records.identity import run_identity, short_hash
from bench.records.result import Result


def with_variants_apart(results: Sequence[Result]) -> list[Result]:
    """Give each way in which the same code behaved a hash of its own, so that no row or column mixes them."""
    samples: dict[Hashable, list[Sample]] = {}
    for result in results:
        for _, work, sample in [*_training_samples(result), *_attack_samples(result)]:
            samples.setdefault(work, []).append(sample)
    variants = {work: _variants(found) for work, found in samples.items()}

    def rehashed(code: dict[str, str], sampled: Iterator[tuple[str, Hashable, Sample]]) -> dict[str, str]:
        code = dict(code)
        for name, work, sample in sampled:
            if len(variants[work]) > 1:
                variant = next(variant for variant in variants[work] if not variant.contradicts(sample))
                code[name] = short_hash(code.get(name), variant.rough_hash(), length=64)
        return code

    def apart(result: Result) -> Result:
        run = result.training
        if run and run.behaviour:
            run = replace(run, code=rehashed(run.code or {}, _training_samples(result)))
        return replace(result, training=run, code=rehashed(result.code, _attack_samples(result)))

    return list(map(apart, results)) if any(len(found) > 1 for found in variants.values()) else list(results)


def _variants(samples: list[Sample]) -> list[Sample]:
    """Return one sample for each behaviour, whatever the order in which they came."""
    variants: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: sample.outputs):
        if all(variant.contradicts(sample) for variant in variants):
            variants.append(sample)
    return variants


def _training_samples(result: Result) -> Iterator[tuple[str, Hashable, Sample]]:
    """Yield each sample with its setting, and with a key that is equal for the samples that should agree."""
    if (run := result.training) and run.behaviour:
        recipe = run_identity(run.settings | {"seed": None, "diagnostics": None}, run.code or {}, run.data_sha256)
        for name, sample in run.behaviour.items():
            yield setting_of(name), (name, sample.probe, repr(recipe)), sample


def _attack_samples(result: Result) -> Iterator[tuple[str, Hashable, Sample]]:
    for key, sample in (result.behaviour or {}).items():
        yield key, (key, sample.probe, result.code.get(key), result.threat), sample
