"""Programs as StableHLO text, and the PJRT clients that run it."""
