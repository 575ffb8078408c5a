"""What happens when: set-up, the three loops, saving, resuming and stopping.

A call is read in call.py and set up in session.py, which gives fit.py or evaluate.py the `Session` of parts.py.
One training step is in step.py.
"""
