"""The prioritized replay is split into shards, which actors write to and learners read."""
