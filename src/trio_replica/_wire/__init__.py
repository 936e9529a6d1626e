"""The protocol's vocabulary: its messages, their encoding, and its limits and durations."""
