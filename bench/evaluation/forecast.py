"""Telling the user how long an evaluation will take, and correcting that from what has been measured."""

from torch import Tensor

from bench.evaluation.attacks import Attack, AutoAttack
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
        count = int(correct.sum())
        self._passes_after_attacks = sum(figure.passes(plan.target, count) for figure in plan.figures)
        if plan.target.subject.run and not plan.is_for_a_verdict:  # Its last epoch meets PGD-20.
            self._passes_after_attacks += attack_of("pgd20").passes * count

    def announce(self, check_passes: int) -> None:
        """Before a long evaluation, say what each part may take and which flags would make it quicker."""
        attacks = {attack.key: self._passes(attack, self._correct) for attack in self._plan.attacks}
        parts = {"the checks for masked gradients": float(check_passes)}
        parts |= {attack_of(key).name: passes for key, passes in attacks.items()}
        parts["other figures"] = self._passes_after_attacks
        total = sum(parts.values())
        if total * self._pass_seconds < _SECONDS_WORTH_A_FORECAST:
            return
        shares = ", ".join(f"{name} {self._duration(passes)}" for name, passes in parts.items() if passes)
        sentences = [
            f"If every example survives, this takes about {self._duration(total)}: {shares}.",
            "Examples that fall cost far less.",
        ]
        choices = self._quicker_choices(attacks, total, check_passes)
        quicker = [f"{flags} ({self._duration(passes)})" for flags, passes in choices.items() if passes < total / 2]
        if quicker:
            sentences.append(f"Quicker: {', '.join(quicker)}.")
        self._progress.note(" ".join(sentences))

    def correct_after(self, attack: Attack, seconds: float, survivors: Tensor) -> None:
        """Say what is left, at the pace of the attacks so far and for the examples that have survived them."""
        self._attacks_left = [other for other in self._attacks_left if other is not attack]
        if attack_of(attack.key).passes:  # What a user's attack spends is unknown, so it cannot set the pace.
            self._passes_done += self._passes(attack, survivors)
            self._seconds_done += seconds
        pace = self._seconds_done / self._passes_done if self._passes_done else self._pass_seconds
        passes_left = sum(self._passes(other, survivors) for other in self._attacks_left) + self._passes_after_attacks
        if passes_left * pace >= _SECONDS_WORTH_A_CORRECTION:
            self._progress.note(f"At the pace so far, about {duration(passes_left * pace)} left.")

    def _passes(self, attack: Attack, survivors: Tensor) -> float:
        given = attack.examples(self._plan.target)
        surviving, correct = int(survivors[:given].sum()), int(self._correct[:given].sum())
        return attack.passes() * (surviving + _COST_OF_A_FALLEN_EXAMPLE * (correct - surviving))

    def _quicker_choices(self, attacks: dict[str, float], total: float, check_passes: int) -> dict[str, float]:
        """Return the passes of the whole evaluation under each flag that would shorten it."""
        choices = {}
        if "fast" in attacks:
            dearer = (passes for key, passes in attacks.items() if attack_of(key).passes and key not in SUITES["fast"])
            choices["--suite fast"] = total - sum(dearer)
        for attack in self._plan.attacks:
            if isinstance(attack, AutoAttack):
                examples = attack.examples(self._plan.target)
                fewer = max(_FEWEST_WORTH_ATTACKING, examples // 10)
                choices[f"--autoattack-n {fewer}"] = total - attacks[attack.key] * (1 - fewer / examples)
        fewer = max(_FEWEST_WORTH_ATTACKING, len(self._correct) // 10)
        choices[f"--n {fewer}"] = check_passes + (total - check_passes) * fewer / len(self._correct)
        return choices

    def _duration(self, passes: float) -> str:
        return duration(passes * self._pass_seconds)
