"""Small cases of every kind of kernel, for the `check` command, the trial and the tests."""
