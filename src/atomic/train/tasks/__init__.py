"""The built-in tasks: questions, scratchpads and answers, made from a seed. Needs no torch."""
