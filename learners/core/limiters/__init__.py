"""A rate limiter says how far actors and learner may run ahead of each other. The leader waits."""

from playfield.learners.core.limiters.base import (
    CALLS_IN_FLIGHT,
    RateLimiter,
    RolloutRequest,
    Scope,
    segments_per_request,
)
from playfield.learners.core.limiters.one_sided import OfflineLimiter, RecordingLimiter
from playfield.learners.core.limiters.policy_lag import PolicyLagLimiter
from playfield.learners.core.limiters.replay_ratio import ReplayRatioLimiter

__all__ = [
    "CALLS_IN_FLIGHT",
    "OfflineLimiter",
    "PolicyLagLimiter",
    "RateLimiter",
    "RecordingLimiter",
    "ReplayRatioLimiter",
    "RolloutRequest",
    "Scope",
    "segments_per_request",
]
