"""Graphs of operators, with no framework in them. `compile.py` shows the order of the stages."""
