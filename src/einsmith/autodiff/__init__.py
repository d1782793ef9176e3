"""The backward pass of a program, derived as another program."""
