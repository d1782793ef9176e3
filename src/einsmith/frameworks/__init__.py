"""For each framework that traces or differentiates, a module that is an `api.frameworks.Framework`.

Each is imported at an op's first call on that framework's arrays, and so must import quickly.
"""
