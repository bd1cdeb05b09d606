"""Fuzzing of the readers of users' files.

An input is a script of edits to a good file, so that most inputs get past the first checks. A
reader must then work, or raise an `AtomicError`.
"""
