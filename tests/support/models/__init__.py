"""Models, with their data and plain loops, that the test files of one subject share."""
