"""A built program as a folder that C can use, and that `es.load` reads back."""
