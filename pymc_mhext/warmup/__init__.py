"""What a step learns before its first kept draw."""
