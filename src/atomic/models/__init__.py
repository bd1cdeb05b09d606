"""The model families, a file each, and their registry. docs/extending.md shows how to add one."""
