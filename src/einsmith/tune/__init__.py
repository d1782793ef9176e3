"""Searching schedules: build, verify, time, record."""
