"""The `antares` command, which takes its job from the environment as Antares's does."""
