"""What happens when: set-up, the three loops, saving, resuming and stopping."""
