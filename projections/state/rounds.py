"""The round counter of a retry loop, and stall detection."""

from dataclasses import dataclass, field

from shipfold.events.limits import MAX_ROUNDS_WITHOUT_PROGRESS

type RoundScore = tuple[int, int]  # The passed gate count and the failure count.


@dataclass
class LoopState:
    """The state of one `on_fail` loop."""

    retry_count: int = 0  # The number of rounds that this loop has started.
    cap: int = 0  # The round cap when the latest round started.
    granted_rounds: int = 0  # Rounds that the user added to the workflow's cap.
    scores: list[RoundScore] = field(default_factory=list)  # Since the user last added rounds.

    def is_stalled(self, latest_score: RoundScore) -> bool:
        """Return whether no recent round, including `latest_score`, scored better than the best earlier round.

        A round is better if more gates passed, or if as many passed with fewer failures.
        """
        ranks = [(passed_count, -failure_count) for passed_count, failure_count in (*self.scores, latest_score)]
        earlier_ranks = ranks[:-MAX_ROUNDS_WITHOUT_PROGRESS]
        recent_ranks = ranks[-MAX_ROUNDS_WITHOUT_PROGRESS:]
        return bool(earlier_ranks) and max(recent_ranks) <= max(earlier_ranks)
