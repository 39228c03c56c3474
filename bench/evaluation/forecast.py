"""Telling the user how long an evaluation will take, and correcting that from what has been measured."""

from torch import Tensor

from bench.evaluation.attacks import Attack, AutoAttack, Pgd
from bench.evaluation.plan import AttackPlan
from bench.progress import Progress
from bench.suites import SUITES, attack_of
from bench.wording import duration

_SECONDS_WORTH_A_FORECAST, _SECONDS_WORTH_A_CORRECTION = 120, 60
_FEWEST_WORTH_ATTACKING = 10
_COST_OF_A_FALLEN_EXAMPLE = 0.1  # As a share of a survivor's, since attacks stop at the first break.


class Forecast:
    """`correct` says which examples are classified correctly. `pass_seconds` is the time of one example's pass."""

    def __init__(self, plan: AttackPlan, correct: Tensor, pass_seconds: float, progress: Progress) -> None:
        self._plan, self._correct, self._pass_seconds, self._progress = plan, correct, pass_seconds, progress
        self._attacks_left = list(plan.attacks)
        self._passes_done, self._seconds_done = 0.0, 0.0

    def announce(self, check_passes: int) -> None:
        """Before a long evaluation, say what each part may take and which flags would make it quicker."""
        checks = check_passes * self._pass_seconds
        attacks = {attack.key: self._seconds(attack, self._correct) for attack in self._plan.attacks}
        parts = {"the checks for masked gradients": checks}
        parts |= {attack_of(key).name: seconds for key, seconds in attacks.items()}
        parts |= self._after_attacks(self._correct)
        total = sum(parts.values())
        if total < _SECONDS_WORTH_A_FORECAST:
            return
        shares = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items() if seconds)
        sentences = [f"If every example survives, this takes about {duration(total)}: {shares}."]
        if not self._plan.target.random:
            sentences.append("Examples that fall cost far less.")
        choices = self._quicker_choices(attacks, total, checks)
        if quicker := [f"{flags} ({duration(seconds)})" for flags, seconds in choices.items() if seconds < total / 2]:
            sentences.append(f"Quicker: {', '.join(quicker)}.")
        self._progress.note(" ".join(sentences))

    def correct_after(self, attack: Attack, seconds: float, survivors: Tensor) -> None:
        """Say what is left, at the pace of the attacks so far and for the examples that have survived them."""
        self._attacks_left = [other for other in self._attacks_left if other is not attack]
        if attack_of(attack.key).passes:  # What a user's attack spends is unknown, so it cannot set the pace.
            self._passes_done += self._passes(attack, survivors)
            self._seconds_done += seconds
        left = sum(self._seconds(other, survivors) for other in self._attacks_left)
        left += sum(self._after_attacks(survivors).values())
        if left >= _SECONDS_WORTH_A_CORRECTION:
            self._progress.note(f"At the pace so far, about {duration(left)} left.")

    @property
    def _pace(self) -> float:
        """Give the seconds of one pass in an attack. Until one has run, the clean pass stands in."""
        return self._seconds_done / self._passes_done if self._passes_done else self._pass_seconds

    def _seconds(self, attack: Attack, survivors: Tensor) -> float:
        # An attack on the unmodified model gains nothing from the quick copy that the others have used.
        pace = self._pace if attack.dtype(self._plan.target) else max(self._pace, self._pass_seconds)
        return pace * self._passes(attack, survivors)

    def _passes(self, attack: Attack, survivors: Tensor) -> float:
        target = self._plan.target
        given = attack.examples(target)
        surviving, correct = int(survivors[:given].sum()), int(self._correct[:given].sum())
        cost_if_fallen = 1 if target.random else _COST_OF_A_FALLEN_EXAMPLE  # No single draw is a break to stop at.
        return attack.passes_on(target) * (surviving + cost_if_fallen * (correct - surviving))

    def _after_attacks(self, survivors: Tensor) -> dict[str, float]:
        """Return the seconds of each figure, and of a run's last epoch."""
        plan, correct, seconds = self._plan, int(self._correct.sum()), {}
        for figure in plan.figures:
            in_passes = self._pace * figure.passes(plan.target, correct)
            seconds[figure.title[0].lower() + figure.title[1:]] = in_passes + figure.seconds(int(survivors.sum()))
        if plan.target.subject.run and not plan.is_for_a_verdict:
            seconds["the last epoch"] = self._seconds(Pgd(plan.target.threat), survivors)
        return seconds

    def _quicker_choices(self, attacks: dict[str, float], total: float, checks: float) -> dict[str, float]:
        """Return the seconds of the whole evaluation under each flag that would shorten it."""
        choices = {}
        if "fast" in attacks:
            dearer = [key for key in attacks if attack_of(key).passes and key not in SUITES["fast"]]
            choices["--suite fast"] = total - sum(attacks[key] for key in dearer)
        for attack in self._plan.attacks:
            if isinstance(attack, AutoAttack):
                examples = attack.examples(self._plan.target)
                fewer = max(_FEWEST_WORTH_ATTACKING, examples // 10)
                choices[f"--autoattack-n {fewer}"] = total - attacks[attack.key] * (1 - fewer / examples)
        fewer = max(_FEWEST_WORTH_ATTACKING, len(self._correct) // 10)
        choices[f"--n {fewer}"] = checks + (total - checks) * fewer / len(self._correct)
        return choices
