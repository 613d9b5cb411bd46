"""What the loops of every family share: axes, staging, copies, tails and tasks."""
