"""Where batches come from: drawing prompts, sampling or replaying their groups, and refilling. All on rank 0."""
