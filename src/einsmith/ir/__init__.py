"""The typed program that every stage shares."""
